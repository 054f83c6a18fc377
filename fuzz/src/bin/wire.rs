#![no_main]

use pg_deputy_fuzz::{plant_seeds, wire};

libfuzzer_sys::fuzz_target!(init: plant_seeds("wire"), |data: &[u8]| wire(data));

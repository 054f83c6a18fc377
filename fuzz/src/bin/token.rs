#![no_main]

use pg_deputy_fuzz::{plant_seeds, token};

libfuzzer_sys::fuzz_target!(init: plant_seeds("token"), |data: &[u8]| token(data));

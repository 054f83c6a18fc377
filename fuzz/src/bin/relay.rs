#![no_main]

use pg_deputy_fuzz::{plant_seeds, relay};

libfuzzer_sys::fuzz_target!(init: plant_seeds("relay"), |data: &[u8]| relay(data));

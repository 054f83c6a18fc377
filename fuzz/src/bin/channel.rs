#![no_main]

use pg_deputy_fuzz::{channel, plant_seeds};

libfuzzer_sys::fuzz_target!(init: plant_seeds("channel"), |data: &[u8]| channel(data));

#![no_main]

use pg_deputy_fuzz::{jwks, plant_seeds};

libfuzzer_sys::fuzz_target!(init: plant_seeds("jwks"), |data: &[u8]| jwks(data));

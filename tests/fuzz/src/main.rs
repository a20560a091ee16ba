//! Gives libFuzzer the target that `TARGET` names, with its seeds in the folder `CORPUS`.

#![no_main]
#![allow(clippy::unwrap_used, reason = "it is test code")]

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs};

use coppice_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> =
    LazyLock::new(|| TARGETS.iter().find(|it| env::var("TARGET").unwrap() == it.name).unwrap());

libfuzzer_sys::fuzz_target!(
    init: {
        let corpus = PathBuf::from(env::var_os("CORPUS").unwrap());
        for (number, seed) in (TARGET.seeds)().into_iter().enumerate() {
            fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
        }
    },
    |input: &[u8]| {
        (TARGET.run)(input);
    }
);

//! The libFuzzer entry point. The script `run` chooses the target and the corpus folder.

#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs, process};

use keelson_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("KEELSON_FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).unwrap_or_else(|| {
        eprintln!("name one of: {}", TARGETS.iter().map(|target| target.name).collect::<Vec<_>>().join(", "));
        process::exit(2)
    })
});

fn write_seeds(target: &Target) {
    let Some(corpus) = env::var_os("KEELSON_FUZZ_CORPUS").map(PathBuf::from) else { return };
    fs::create_dir_all(&corpus).expect("a corpus folder");
    for (index, seed) in (target.seeds)().iter().enumerate() {
        fs::write(corpus.join(format!("seed-{index}")), seed).expect("a corpus folder");
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(&TARGET), |input: &[u8]| (TARGET.check)(input));

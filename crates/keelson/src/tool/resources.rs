//! Programs that use up resources and read limits.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::thread;

use anyhow::{Context, Result};
use clap::Subcommand;

use crate::output::say;

#[derive(Subcommand)]
pub enum Tool {
    /// Takes memory, and keeps it during the following steps
    Hoard { mebibytes: u16 },
    /// Writes a file of a size
    Fill { file: PathBuf, mebibytes: u16 },
    /// Starts threads until there are so many or the kernel refuses one, and prints how many it started
    Threads { count: u16 },
    /// Prints the container's CPU weight, CPU quota and memory limit, on either cgroup version
    Limits,
}

pub fn run(tool: Tool) -> Result<ExitCode> {
    match tool {
        Tool::Hoard { mebibytes } => _ = std::hint::black_box(&*vec![1u8; usize::from(mebibytes) << 20].leak()),
        Tool::Fill { file, mebibytes } => {
            let mut content = io::repeat(1).take(u64::from(mebibytes) << 20);
            let written = File::create(&file).and_then(|mut file| io::copy(&mut content, &mut file));
            written.with_context(|| format!("cannot write {}", file.display()))?;
        }
        Tool::Threads { count } => {
            let idle = || loop {
                thread::park();
            };
            say!("{}", (0..count).take_while(|_| thread::Builder::new().spawn(idle).is_ok()).count());
        }
        Tool::Limits => limits()?,
    }
    Ok(ExitCode::SUCCESS)
}

fn limits() -> Result<()> {
    let root = Path::new("/sys/fs/cgroup");
    let read = |file: &str| -> Result<String> {
        let text = fs::read_to_string(root.join(file)).with_context(|| format!("cannot read {file}"))?;
        // Version 1 writes no limit as -1, or as nearly the greatest number.
        let number = text.split_whitespace().next().and_then(|word| word.parse::<u64>().ok());
        Ok(number.filter(|number| *number < 1 << 62).map_or("max".to_owned(), |number| number.to_string()))
    };
    let (unit, [weight, quota, memory]) = match root.join("cgroup.controllers").exists() {
        true => ("weight", ["cpu.weight", "cpu.max", "memory.max"]),
        false => ("shares", ["cpu/cpu.shares", "cpu/cpu.cfs_quota_us", "memory/memory.limit_in_bytes"]),
    };
    say!("{unit}={} quota={} memory={}", read(weight)?, read(quota)?, read(memory)?);
    Ok(())
}

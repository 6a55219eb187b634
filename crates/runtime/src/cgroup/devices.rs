//! The devices that an unprivileged container may open: a list on version 1, and a BPF program on version 2.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

use crate::error::{Context, Result};
use crate::files::configure;

/// Character devices by major and minor number: null, zero, full, random, urandom, tty, ptmx, pts/* and, as under
/// runc, net/tun, which VPN images make for themselves and which does nothing without `CAP_NET_ADMIN`.
/// Making a node for any device is allowed too; opening it is not.
#[rustfmt::skip]
const ALLOWED: [(i32, Option<i32>); 9] = [
    (1, Some(3)), (1, Some(5)), (1, Some(7)), (1, Some(8)), (1, Some(9)), (5, Some(0)), (5, Some(2)), (136, None),
    (10, Some(200)),
];

pub fn restrict_v1(dir: &Path) -> Result<()> {
    configure(&dir.join("devices.deny"), "a")?;
    let allow = dir.join("devices.allow");
    let open = ALLOWED.map(|(major, minor)| format!("c {major}:{} rwm", minor.map_or("*".into(), |n| n.to_string())));
    for rule in open.iter().map(String::as_str).chain(["c *:* m", "b *:* m"]) {
        match crate::files::set(&allow, rule) {
            // The node itself is denied these, so its containers are too.
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => {}
            allowed => allowed.context(format_args!("cannot write {}", allow.display()))?,
        }
    }
    Ok(())
}

pub fn restrict_v2(dir: &Path) -> Result<()> {
    attach(dir, &program()).context("cannot attach the device filter (the kernel needs CONFIG_CGROUP_BPF)")
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

/// The program gets three words (access and device type, major, minor) and returns 1 to allow.
fn program() -> Vec<Instruction> {
    const MKNOD: i32 = 1;
    const CHARACTER: i32 = 2;
    let (result, context, access, kind, major, minor) = (0, 1, 2, 3, 4, 5);
    let op = |code, target: u8, source: u8, offset, immediate| {
        let registers = if cfg!(target_endian = "little") { source << 4 | target } else { target << 4 | source };
        Instruction { code, registers, offset, immediate }
    };
    let load = |target, offset| op(0x61, target, context, offset, 0);
    let skip_unless = |register, value, count| op(0x55, register, 0, count, value);
    let finish = |verdict| [op(0xb7, result, 0, 0, verdict), op(0x95, 0, 0, 0, 0)];

    let (shift_right, mask) = (op(0x77, access, 0, 0, 16), op(0x57, kind, 0, 0, 0xffff));
    let mut program = vec![load(access, 0), shift_right, load(kind, 0), mask, load(major, 4), load(minor, 8)];
    program.push(skip_unless(access, MKNOD, 2));
    program.extend(finish(1));
    for (allowed_major, allowed_minor) in ALLOWED {
        let minor_test = allowed_minor.map(|allowed| skip_unless(minor, allowed, 2));
        let rest = 2 + i16::from(minor_test.is_some());
        program.extend([skip_unless(kind, CHARACTER, rest + 1), skip_unless(major, allowed_major, rest)]);
        program.extend(minor_test.into_iter().chain(finish(1)));
    }
    program.extend(finish(0));
    program
}

fn attach(dir: &Path, program: &[Instruction]) -> io::Result<()> {
    const PROG_LOAD: i32 = 5;
    const PROG_ATTACH: i32 = 8;
    const TYPE_CGROUP_DEVICE: u32 = 15;
    const ATTACH_CGROUP_DEVICE: u32 = 6;
    const ALLOW_MULTI: u32 = 2;

    #[repr(C)]
    struct Load {
        kind: u32,
        length: u32,
        instructions: u64,
        license: u64,
    }
    fn bpf<T>(command: i32, attributes: &T) -> io::Result<i32> {
        // SAFETY: the kernel reads `size_of::<T>()` bytes, and the buffers that they point to outlive the call.
        match unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) } {
            -1 => Err(io::Error::last_os_error()),
            result => Ok(result as i32),
        }
    }

    let cgroup = File::open(dir)?;
    let (instructions, license) = (program.as_ptr() as u64, c"Apache-2.0".as_ptr() as u64);
    let loaded =
        bpf(PROG_LOAD, &Load { kind: TYPE_CGROUP_DEVICE, length: program.len() as u32, instructions, license })?;
    // SAFETY: loading a program returns a new descriptor.
    let loaded = unsafe { OwnedFd::from_raw_fd(loaded) };
    bpf(PROG_ATTACH, &[cgroup.as_raw_fd() as u32, loaded.as_raw_fd() as u32, ATTACH_CGROUP_DEVICE, ALLOW_MULTI])
        .map(drop)
}

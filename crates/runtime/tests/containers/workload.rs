//! What the test binary does inside a container: the steps that its arguments name, printing each one's error.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::process::ExitCode;

use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::MountFlags;

pub fn act(steps: &[String]) -> ExitCode {
    for step in steps {
        let (verb, argument) = step.split_once(' ').unwrap_or((step, ""));
        if verb == "exit" {
            return ExitCode::from(argument.parse::<u8>().unwrap());
        }
        if let Err(error) = perform(verb, argument) {
            println!("{step}: {:?}", error.kind());
        }
    }
    ExitCode::SUCCESS
}

fn perform(verb: &str, argument: &str) -> io::Result<()> {
    match verb {
        "echo" => println!("{argument}"),
        "warn" => eprintln!("{argument}"),
        "cat" => println!("{}", fs::read_to_string(argument)?.trim_end()),
        "touch" => fs::write(argument, "touched\n")?,
        "open" => drop(fs::File::options().write(true).open(argument)?),
        "link" => println!("{}", fs::read_link(argument)?.display()),
        "env" => println!("{}", std::env::var(argument).unwrap_or_default()),
        "copy" => drop(io::copy(&mut io::stdin(), &mut io::stdout())?),
        "line" => drop(io::stdin().read_line(&mut String::new())?),
        "wait" => loop {
            std::thread::park();
        },
        "ls" => {
            let mut names: Vec<_> = fs::read_dir(argument)?.flatten().map(|entry| entry.file_name()).collect();
            names.sort();
            println!("{}", names.join(" ".as_ref()).display());
        }
        "stat" => {
            let file = fs::symlink_metadata(argument)?;
            println!("{:o} {}:{} {} {}", file.mode(), file.uid(), file.gid(), file.nlink(), file.mtime());
        }
        "note" => {
            let mut value = [0; 64];
            let length = rustix::fs::getxattr(argument, "user.note", &mut value[..])?;
            println!("{}", value[..length].escape_ascii());
        }
        "status" => {
            let status = fs::read_to_string("/proc/self/status")?;
            let value = status.lines().find_map(|line| line.strip_prefix(argument)?.strip_prefix(':'));
            println!("{}", Vec::from_iter(value.unwrap_or_default().split_whitespace()).join(" "));
        }
        "size" => {
            let size = rustix::termios::tcgetwinsize(io::stdin())?;
            println!("{}x{}", size.ws_col, size.ws_row);
        }
        // A number that no driver has, so the device filter is all that an open can reach.
        "mknod" => {
            rustix::fs::mknodat(CWD, argument, FileType::CharacterDevice, Mode::RWXU, rustix::fs::makedev(60, 0))?
        }
        "inode" => println!("{}:{}", fs::metadata(argument)?.dev(), fs::metadata(argument)?.ino()),
        "remove" => fs::remove_file(argument)?,
        "owner" => println!("{}:{}", fs::metadata(argument)?.uid(), fs::metadata(argument)?.gid()),
        "words" => println!("{}", Vec::from_iter(fs::read_to_string(argument)?.split_whitespace()).join(" ")),
        "mount" => rustix::mount::mount("tmpfs", argument, "tmpfs", MountFlags::empty(), None)?,
        "remount" => rustix::mount::mount_remount(argument, MountFlags::BIND, "")?,
        // A system call's number and its first argument, which is not an address.
        "call" => {
            let numbers: Vec<libc::c_long> = argument.split(' ').map(|number| number.parse().unwrap()).collect();
            // SAFETY: the tests name calls that take no memory, or none that is valid.
            if unsafe { libc::syscall(numbers[0], numbers[1], 0usize, 0usize) } == -1 {
                return Err(io::Error::last_os_error());
            }
        }
        "allocate" => drop(std::hint::black_box(vec![1u8; argument.parse::<usize>().unwrap() << 20])),
        "become" => rustix::thread::set_thread_uid(rustix::fs::Uid::from_raw(argument.parse().unwrap()))?,
        "trap" => {
            extern "C" fn exit_with_signal(signal: i32) {
                // SAFETY: `_exit` may be called from a signal handler.
                unsafe { libc::_exit(signal) }
            }
            // SAFETY: the handler has the right signature, and only exits.
            unsafe { libc::signal(argument.parse().unwrap(), exit_with_signal as *const () as libc::sighandler_t) };
        }
        other => panic!("unknown step {other}"),
    }
    io::stdout().flush()
}

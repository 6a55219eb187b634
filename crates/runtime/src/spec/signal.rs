//! Signal names, as images and pods spell them.

use crate::error::{Result, fail};

#[rustfmt::skip]
const NAMED: &[(&str, i32)] = {
    use libc::*;
    &[
        ("ABRT", SIGABRT), ("ALRM", SIGALRM), ("BUS", SIGBUS), ("CHLD", SIGCHLD), ("CLD", SIGCHLD), ("CONT", SIGCONT),
        ("FPE", SIGFPE), ("HUP", SIGHUP), ("ILL", SIGILL), ("INT", SIGINT), ("IO", SIGIO), ("IOT", SIGABRT),
        ("KILL", SIGKILL), ("PIPE", SIGPIPE), ("POLL", SIGIO), ("PROF", SIGPROF), ("PWR", SIGPWR), ("QUIT", SIGQUIT),
        ("SEGV", SIGSEGV), ("STKFLT", SIGSTKFLT), ("STOP", SIGSTOP), ("SYS", SIGSYS), ("TERM", SIGTERM),
        ("TRAP", SIGTRAP), ("TSTP", SIGTSTP), ("TTIN", SIGTTIN), ("TTOU", SIGTTOU), ("URG", SIGURG), ("USR1", SIGUSR1),
        ("USR2", SIGUSR2), ("VTALRM", SIGVTALRM), ("WINCH", SIGWINCH), ("XCPU", SIGXCPU), ("XFSZ", SIGXFSZ),
        ("RTMIN", RTMIN), ("RTMAX", RTMAX),
    ]
};
/// glibc's range, which is the one that images mean, whatever library Keelson is built with.
const RTMIN: i32 = 34;
const RTMAX: i32 = 64;

/// Reads `SIGTERM`, `term`, `15` or `SIGRTMIN+3`.
pub fn parse_signal(text: &str) -> Result<i32> {
    let upper = text.to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let real_time =
        |prefix, base: i32| base.checked_add(name.strip_prefix(prefix)?.parse().ok()?).filter(|n| *n >= RTMIN);
    let named = NAMED.iter().find(|(known, _)| *known == name).map(|(_, number)| *number);
    match named.or(name.parse().ok()).or(real_time("RTMIN", RTMIN)).or(real_time("RTMAX", RTMAX)) {
        Some(number @ 1..=RTMAX) => Ok(number),
        _ => fail!("{text:?} is not a signal"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signals_have_several_spellings() {
        let parsed =
            ["SIGQUIT", "term", "9", "SIGRTMIN+3", "RTMAX-1", "0", "65", "SIGRTMIN-1", "SIGNAL"].map(parse_signal);
        assert_eq!(parsed.map(Result::ok), [Some(3), Some(15), Some(9), Some(37), Some(63), None, None, None, None]);
    }
}

//! Runs compiled filters in an interpreter, which reaches the ABIs that this machine lacks.

use libc::{SECCOMP_RET_ALLOW as ALLOW, SECCOMP_RET_ERRNO as ERRNO, SECCOMP_RET_KILL_PROCESS as KILL};
use serde_json::{Value, json};

use super::compile::*;
use super::*;

const X86: &[Abi] = &[Abi::X86_64, Abi::X86, Abi::X32];
const ARM: &[Abi] = &[Abi::Aarch64, Abi::Arm];
const EPERM: u32 = ERRNO | libc::EPERM as u32;
const ENOSYS: u32 = ERRNO | libc::ENOSYS as u32;

fn run(program: &[Instruction], abi: Abi, call: &str, arguments: &[u64]) -> u32 {
    let mut data = vec![abi.number(call).unwrap_or_else(|| panic!("{abi:?} lacks {call}")), abi.audit_arch(), 0, 0];
    data.extend(arguments.iter().flat_map(|argument| [*argument as u32, (argument >> 32) as u32]));
    data.resize(16, 0);
    let (mut next, mut word) = (0, 0);
    loop {
        let Instruction(code, yes, no, operand) = program[next];
        let branch = |taken| usize::from(if taken { yes } else { no });
        next += 1;
        match code {
            LOAD => word = data[operand as usize / 4],
            AND => word &= operand,
            JUMP => next += operand as usize,
            IF_EQUAL => next += branch(word == operand),
            IF_GREATER => next += branch(word > operand),
            IF_AT_LEAST => next += branch(word >= operand),
            RETURN => return operand,
            other => panic!("unknown instruction {other:#x}"),
        }
    }
}

fn build(profile: Value, capabilities: &[String]) -> Result<Vec<Instruction>> {
    Ok(Filter::of(serde_json::from_value(profile).context("invalid")?, X86, capabilities)?.program)
}

#[test]
fn the_default_profile_holds_on_every_abi() {
    for abis in [X86, ARM] {
        let plain = compile(&default::profile(abis, &[]), abis).unwrap();
        let admin = compile(&default::profile(abis, &["CAP_SYS_ADMIN".into()]), abis).unwrap();
        #[rustfmt::skip]
        let cases = [
            ("read",           0,                          ALLOW,  ALLOW),
            ("execve",         0,                          ALLOW,  ALLOW),
            ("clone",          libc::SIGCHLD as u64,       ALLOW,  ALLOW),
            ("clone",          libc::CLONE_NEWUSER as u64, EPERM,  ALLOW),
            ("clone3",         0,                          ENOSYS, ALLOW),
            ("unshare",        0,                          EPERM,  ALLOW),
            ("mount",          0,                          EPERM,  ALLOW),
            ("keyctl",         0,                          EPERM,  EPERM),
            ("io_uring_setup", 0,                          EPERM,  EPERM),
            ("personality",    8,                          ALLOW,  ALLOW),
            ("personality",    0x4_0000,                   EPERM,  EPERM),
            ("socket",         libc::AF_INET as u64,       ALLOW,  ALLOW),
            ("socket",         libc::AF_ALG as u64,        EPERM,  EPERM),
            ("socket",         1 << 32 | 40,               EPERM,  EPERM),
            ("file_setattr",   0,                          ENOSYS, ENOSYS),
        ];
        for abi in abis {
            for (call, argument, without, with) in cases {
                let found = [&plain, &admin].map(|program| run(program, *abi, call, &[argument]));
                assert_eq!(found, [without, with], "{abi:?} {call}({argument:#x})");
            }
        }
        assert_eq!(run(&plain, abis[0], "newfstatat", &[]), ALLOW);
    }
}

#[test]
fn every_name_in_the_default_profile_is_a_call() {
    for name in default::profile(X86, &[]).syscalls.iter().flat_map(|rule| &rule.names) {
        assert!(X86.iter().chain(ARM).any(|abi| abi.number(name).is_some()), "{name}");
    }
}

#[test]
fn operators_compare_all_64_bits() {
    type Holds = fn(u64, u64) -> bool;
    let values = [0, 5, 6, 1 << 32, 1 << 32 | 5, 1 << 32 | 6, 2 << 32, 2 << 32 | 5, u64::MAX];
    let operators: [(&str, Holds); 7] = [
        ("NE", |a, b| a != b),
        ("LT", |a, b| a < b),
        ("LE", |a, b| a <= b),
        ("EQ", |a, b| a == b),
        ("GE", |a, b| a >= b),
        ("GT", |a, b| a > b),
        ("MASKED_EQ", |a, mask| a & mask == 1 << 32 | 4),
    ];
    for ((op, holds), value) in operators.into_iter().flat_map(|op| values.map(|value| (op, value))) {
        let args = json!([
            {"index": 1, "op": format!("SCMP_CMP_{op}"), "value": value, "valueTwo": 1u64 << 32 | 4},
            {"index": 0, "op": "SCMP_CMP_EQ", "value": 7},
        ]);
        let rule = json!({"names": ["read"], "action": "SCMP_ACT_ERRNO", "args": args});
        let program = build(json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}), &[]).unwrap();
        for argument in values {
            let found = [7, 8].map(|first| run(&program, Abi::X86_64, "read", &[first, argument]));
            let expected = if holds(argument, value) { EPERM } else { ALLOW };
            assert_eq!(found, [expected, ALLOW], "{argument:#x} {op} {value:#x}");
        }
    }
}

#[test]
fn rules_combine_and_no_abi_gets_around_them() {
    let is = |value| json!({"index": 0, "op": "SCMP_CMP_EQ", "value": value});
    let profile = json!({
        "defaultAction": "SCMP_ACT_LOG",
        "archMap": [{"architecture": "SCMP_ARCH_X86_64", "subArchitectures": ["SCMP_ARCH_X86"]}],
        "syscalls": [
            {"names": ["dup", "added_next_year"], "action": "SCMP_ACT_ALLOW", "args": null},
            {"names": ["dup"], "action": "SCMP_ACT_TRAP", "args": [is(1), is(2)]},
            {"names": ["connect", "shmget"], "action": "SCMP_ACT_ERRNO", "errnoRet": 13},
            {"names": ["acct"], "action": "SCMP_ACT_TRACE", "errnoRet": 9, "includes": {"caps": ["CAP_KILL"]}},
            {"names": ["sync"], "action": "SCMP_ACT_KILL_THREAD", "excludes": {"caps": ["CAP_KILL"]}},
        ],
    });
    let program = build(profile, &["CAP_KILL".into()]).unwrap();
    let cases = [
        (Abi::X86_64, "dup", 0, ALLOW),
        (Abi::X86_64, "dup", 2, libc::SECCOMP_RET_TRAP),
        (Abi::X86_64, "acct", 0, libc::SECCOMP_RET_TRACE | 9),
        (Abi::X86_64, "sync", 0, libc::SECCOMP_RET_LOG),
        (Abi::X86, "connect", 0, ERRNO | 13),
        (Abi::X86, "socketcall", 3, ERRNO | 13),
        (Abi::X86, "ipc", 1 << 16 | 23, ERRNO | 13),
        (Abi::X32, "dup", 0, KILL),
        (Abi::Arm, "dup", 0, KILL),
    ];
    for (abi, call, argument, expected) in cases {
        assert_eq!(run(&program, abi, call, &[argument]), expected, "{abi:?} {call}");
    }
}

#[test]
fn a_bad_profile_says_what_is_wrong() {
    let with = |rule: Value| json!({"defaultAction": "SCMP_ACT_ALLOW", "listenerPath": "/a", "syscalls": [rule]});
    let comparing = |args: Value| with(json!({"names": ["read"], "action": "SCMP_ACT_LOG", "args": args}));
    let notify = json!({"names": ["read"], "action": "SCMP_ACT_NOTIFY"});
    let cases = [
        (json!({}), "defaultAction"),
        (json!({"defaultAction": "SCMP_ACT_MAYBE"}), "SCMP_ACT_MAYBE"),
        (json!({"defaultAction": "SCMP_ACT_NOTIFY"}), "default action"),
        (json!({"defaultAction": "SCMP_ACT_LOG", "architectures": ["x86"]}), "architecture"),
        (json!({"defaultAction": "SCMP_ACT_LOG", "syscalls": [notify]}), "listenerPath"),
        (with(json!({"names": ["sendmsg"], "action": "SCMP_ACT_NOTIFY"})), "sendmsg"),
        (comparing(json!([{"index": 6, "op": "SCMP_CMP_EQ"}])), "index 6"),
        (comparing(vec![json!({"index": 0, "op": "SCMP_CMP_EQ"}); 1000].into()), "4096"),
    ];
    for (profile, phrase) in cases {
        let message = build(profile, &[]).unwrap_err().to_string();
        assert!(message.contains(phrase), "{message:?} lacks {phrase:?}");
    }
}

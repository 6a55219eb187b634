//! What decides how a container is confined: its seccomp profile, and its image's accounts.

use keelson_runtime::fuzzing;

use crate::{Target, texts};

const PROFILES: &[&str] = &[
    r#"{"defaultAction":"SCMP_ACT_ERRNO","defaultErrnoRet":38,"architectures":["SCMP_ARCH_X86","SCMP_ARCH_X32"],
"syscalls":[{"names":["read","socket","shmget"],"action":"SCMP_ACT_ALLOW"},{"names":["clone"],"action":"SCMP_ACT_LOG",
"args":[{"index":0,"value":2114060288,"valueTwo":0,"op":"SCMP_CMP_MASKED_EQ"},{"index":5,"value":9,"op":"SCMP_CMP_LT"}]}]}"#,
    r#"{"defaultAction":"SCMP_ACT_ALLOW","listenerPath":"/a","flags":["SECCOMP_FILTER_FLAG_LOG"],"syscalls":[
{"names":["dup"],"action":"SCMP_ACT_NOTIFY","includes":{"caps":["CAP_KILL"]},
"args":[{"index":1,"value":1,"op":"SCMP_CMP_NE"},{"index":1,"value":2,"op":"SCMP_CMP_GE"}]}]}"#,
];

pub const SECCOMP: Target = Target {
    name: "seccomp",
    seeds: || texts(PROFILES),
    check: |input| {
        const JUMP: u16 = 0x05;
        const RETURN: u16 = 0x06;
        let Ok(program) = fuzzing::seccomp_program(input) else { return };
        assert!((1..=4096).contains(&program.len()));
        // The kernel refuses a program that can run past its end.
        for (position, &(operation, if_true, if_false, operand)) in program.iter().enumerate() {
            let skipped = if operation == JUMP { operand as usize } else { if_true.max(if_false).into() };
            assert!(operation == RETURN || position + 1 + skipped < program.len());
        }
    },
};

/// The input is the image's user, its `/etc/passwd` and its `/etc/group`, with `|` between them.
pub const ACCOUNTS: Target = Target {
    name: "accounts",
    seeds: || {
        let files = "root:x:0:0::/root:/bin/sh\n#\napp:x:999:998::/data:\nshort:x:7|app:x:998:\nstaff:x:50:other,app";
        ["", "app", "999:staff", "short:+2147483647"].map(|user| format!("{user}|{files}").into_bytes()).into()
    },
    check: |input| {
        let text = String::from_utf8_lossy(input);
        let mut parts = text.splitn(3, '|');
        let [name, passwd, group] = [(); 3].map(|()| parts.next().unwrap_or_default());
        let Ok(user) = fuzzing::image_user(name, passwd, group) else { return };
        assert!(user.groups.contains(&user.gid));
        assert!(user.groups.iter().chain([&user.uid]).all(|id| i32::try_from(*id).is_ok()));
        // No account can give a number another meaning.
        assert!(name.parse::<u32>().ok().is_none_or(|number| number == user.uid));
    },
};

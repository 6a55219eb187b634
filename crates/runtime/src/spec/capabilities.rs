//! Which capabilities a container keeps.

use crate::api::Security;
use crate::error::{Context, Result, fail};

/// In the order of the kernel's numbers.
const NAMES: &str = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE \
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE \
    SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL \
    SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE";
const DEFAULT: &str = "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW SETFCAP \
    SETGID SETPCAP SETUID SYS_CHROOT";

/// The capabilities of this process, one bit each.
pub fn own_capabilities() -> Result<u64> {
    Ok(rustix::thread::capabilities(None).context("cannot read Keelson's capabilities")?.permitted.bits())
}

/// `ALL` applies first, so that dropping all and adding one leaves that one.
pub fn resolve(security: &Security, available: u64) -> Result<Vec<String>> {
    let is_all = |name: &&String| name.eq_ignore_ascii_case("ALL");
    let (add, drop) = (&security.add_capabilities, &security.drop_capabilities);
    let mut kept = available;
    if !security.privileged {
        if drop.iter().any(|name| is_all(&name)) {
            kept = 0;
        } else if !add.iter().any(|name| is_all(&name)) {
            kept &= DEFAULT.split(' ').filter_map(bit).sum::<u64>();
        }
        for name in add.iter().filter(|name| !is_all(name)) {
            let Some(bit) = bit(name) else { fail!("cannot add the unknown capability {name:?}") };
            if available & bit == 0 {
                fail!("cannot add the capability {name}: Keelson itself runs without it");
            }
            kept |= bit;
        }
        // Nobody has an unknown capability, so dropping one is done already.
        kept &= !capability_bits(drop);
    }
    let names = NAMES.split(' ').enumerate().filter(|(number, _)| kept & (1 << number) != 0);
    Ok(names.map(|(_, name)| format!("CAP_{name}")).collect())
}

/// One bit for each of the named capabilities that exists.
pub fn capability_bits(names: &[String]) -> u64 {
    names.iter().filter_map(|name| bit(name)).fold(0, |bits, bit| bits | bit)
}

fn bit(name: &str) -> Option<u64> {
    let name = name.to_ascii_uppercase();
    NAMES.split(' ').position(|known| known == name.trim_start_matches("CAP_")).map(|number| 1 << number)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(add: &[&str], drop: &[&str], available: u64) -> Result<Vec<String>> {
        let owned = |names: &[&str]| names.iter().map(|name| name.to_string()).collect();
        resolve(
            &Security { add_capabilities: owned(add), drop_capabilities: owned(drop), ..Default::default() },
            available,
        )
    }

    #[test]
    fn additions_and_drops_change_the_default_set() {
        let mask = |add, drop| kept(add, drop, u64::MAX).unwrap().iter().filter_map(|name| bit(name)).sum::<u64>();
        assert_eq!(mask(&[], &[]), 0xa804_25fb);
        assert_eq!(mask(&["net_admin"], &["CAP_CHOWN"]), 0xa804_35fa);
        assert_eq!(mask(&["NET_BIND_SERVICE"], &["ALL"]), 0x400);
        assert_eq!(mask(&["ALL"], &["CHOWN"]), 0x1ff_ffff_fffe);
    }

    #[test]
    fn what_cannot_be_given_is_refused() {
        assert!(kept(&["FLY"], &[], u64::MAX).unwrap_err().to_string().contains("unknown"));
        assert!(kept(&["SYS_TIME"], &[], 1).unwrap_err().to_string().contains("runs without it"));
        assert_eq!(kept(&["ALL"], &[], 1).unwrap(), ["CAP_CHOWN"]);
    }
}

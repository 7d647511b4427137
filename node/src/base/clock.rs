//! The clock that leases are counted on. Unlike `Instant`, it goes on while the machine sleeps.

use muster_common::fleet::lease::Uptime;

#[cfg(target_os = "linux")]
const CLOCK: libc::clockid_t = libc::CLOCK_BOOTTIME;
/// On macOS this one counts sleep.
#[cfg(not(target_os = "linux"))]
const CLOCK: libc::clockid_t = libc::CLOCK_MONOTONIC;

pub(crate) fn uptime() -> Uptime {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local. The call cannot fail for a clock that exists.
    unsafe { libc::clock_gettime(CLOCK, &mut time) };
    Uptime { milliseconds: time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000 }
}

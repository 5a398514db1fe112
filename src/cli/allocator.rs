//! Sets up the C library's allocator.

/// glibc gives each thread an arena, up to eight per core, and each arena keeps the most that it ever
/// held. Frames are made on one thread and freed on another, so a few shared arenas take much less.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub fn share_arenas() {
    if std::env::var_os("MALLOC_ARENA_MAX").is_none() {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // SAFETY: it takes two integers, and the process has no other thread yet.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, (cores / 2).clamp(1, 4) as i32) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn share_arenas() {}

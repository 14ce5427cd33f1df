//! Two defaults of glibc that do not suit a small static program. musl needs neither change.

/// Call this before any thread starts.
#[allow(unsafe_code)]
pub fn configure() {
    // Static glibc would load the host's NSS modules, which were built for another glibc and can crash it.
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: the signature is that of <nss.h>, and both strings are static and terminated.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
    // One heap for all threads, and large buffers go back to the kernel when they are freed. By default each thread
    // keeps a heap as large as the most that it ever needed.
    #[cfg(target_env = "gnu")]
    for (setting, value) in [(nix::libc::M_ARENA_MAX, 1), (nix::libc::M_MMAP_THRESHOLD, 128 << 10)] {
        // SAFETY: it takes two integers, and no other thread is allocating.
        unsafe { nix::libc::mallopt(setting, value) };
    }
}

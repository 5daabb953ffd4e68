//! The kernel's release, for the few facts that it cannot be asked about.

use std::fmt;

use nix::sys::utsname::uname;

/// As in `6.1.0-13-amd64`.
pub struct KernelRelease(pub String);

impl KernelRelease {
    pub fn current() -> Self {
        let release = uname().map(|it| it.release().to_string_lossy().into_owned());
        Self(release.unwrap_or_default())
    }

    pub fn is_at_least(&self, major_and_minor: [u32; 2]) -> bool {
        let numbers = self.0.split(|it: char| !it.is_ascii_digit());
        numbers
            .map_while(|it| it.parse::<u32>().ok())
            .ge(major_and_minor)
    }

    /// Whether conntrack takes a much delayed TCP segment for invalid, and leaves it untranslated.
    pub fn mistakes_late_segments(&self) -> bool {
        !self.is_at_least([6, 1])
    }
}

impl fmt::Display for KernelRelease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Linux {}", self.0)
    }
}

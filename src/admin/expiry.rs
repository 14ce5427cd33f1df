//! Warns that a certificate will expire, early enough to bring a new certificate to every machine.

use std::time::{Duration, SystemTime};

use crate::base::time::rfc3339;

const SECONDS_PER_DAY: u64 = 24 * 3600;
const NOTICE: Duration = Duration::from_secs(90 * SECONDS_PER_DAY);

/// Whether the certificate expires within 90 days, or has expired.
pub fn is_near(not_after: SystemTime, now: SystemTime) -> bool {
    not_after <= now + NOTICE
}

/// Returns a warning if the expiry [`is_near`], and otherwise `None`. The caller adds the remedy.
pub fn warning(subject: &str, not_after: SystemTime, now: SystemTime) -> Option<String> {
    if !is_near(not_after, now) {
        return None;
    }
    let end = rfc3339(not_after);
    Some(match not_after.duration_since(now).map(|left| left.as_secs() / SECONDS_PER_DAY) {
        Err(_) => format!("{subject} expired at {end}"),
        Ok(0 | 1) => format!("{subject} expires in less than two days, at {end}"),
        Ok(days) => format!("{subject} expires in {days} days, at {end}"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_warning_starts_90_days_before_the_end() {
        let end = SystemTime::UNIX_EPOCH + Duration::from_secs(100 * SECONDS_PER_DAY);
        let second = Duration::from_secs(1);
        for (now, expected) in [
            (end - NOTICE - second, None),
            (end - NOTICE, Some("it expires in 90 days, at 1970-04-11T00:00:00Z")),
            (end - second, Some("it expires in less than two days, at 1970-04-11T00:00:00Z")),
            (end + second, Some("it expired at 1970-04-11T00:00:00Z")),
        ] {
            assert_eq!(warning("it", end, now).as_deref(), expected);
        }
    }
}

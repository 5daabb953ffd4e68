//! Addresses and ranges, in every spelling that an API server has ever stored.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net};

/// Those of RFC 1918, RFC 6598 and RFC 4193, in which clusters commonly live.
pub const PRIVATE_NETWORKS: [IpNet; 5] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 0)), 8),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(100, 64, 0, 0)), 10),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(172, 16, 0, 0)), 12),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(192, 168, 0, 0)), 16),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfc00, 0, 0, 0, 0, 0, 0, 0)), 7),
];

/// Padding is trimmed, leading zeros are decimal, and an IPv4-mapped address is IPv4.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    as_written(text.trim()).map(|address| address.to_canonical())
}

/// As [`parse_address`], with host bits masked. A bare address is no range.
pub fn parse_range(text: &str) -> Option<IpNet> {
    let (address, length) = text.trim().split_once('/')?;
    // `u8` would also take a sign.
    if length.starts_with('+') {
        return None;
    }
    let range = IpNet::new(as_written(address)?, length.parse().ok()?).ok()?;
    // Masking comes first, as in Go: below /96 it leaves an address that is no longer mapped.
    let range = range.trunc();
    match (range, range.addr().to_canonical()) {
        (IpNet::V6(_), IpAddr::V4(mapped)) => Ipv4Net::new(mapped, range.prefix_len() - 96)
            .ok()
            .map(IpNet::V4),
        _ => Some(range),
    }
}

/// As [`parse_range`], but a bare address is one host.
pub fn parse_entry(text: &str) -> Option<IpNet> {
    parse_range(text).or_else(|| parse_address(text).map(IpNet::from))
}

/// The range that `text` really covers, if that is far wider than its address suggests, as when
/// `198.51.100.0/24` loses its last digit. A host's address with the length of its network, such
/// as `192.0.2.77/24`, is not too wide.
pub fn too_wide(text: &str) -> Option<IpNet> {
    let (address, length) = text.trim().split_once('/')?;
    let (address, length) = (as_written(address)?, length.parse::<u32>().ok()?);
    // The bits are aligned to the left. Those past `subnet` usually number a host.
    let (bits, subnet, widest_network) = match address {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96, 24, 8),
        IpAddr::V6(address) => (address.to_bits(), 64, 16),
    };
    let has_host_bits = bits.checked_shl(length).is_some_and(|rest| rest != 0);
    let network_bits = bits & !(u128::MAX >> subnet);
    let suggested = (u128::BITS - network_bits.trailing_zeros()).next_multiple_of(8);
    let loses_mapping = address != address.to_canonical() && length < 96;
    (has_host_bits && (length < widest_network || length + 8 <= suggested || loses_mapping))
        .then(|| parse_range(text))?
}

fn as_written(text: &str) -> Option<IpAddr> {
    text.parse()
        .or_else(|_| without_leading_zeros(text).parse())
        .ok()
}

fn without_leading_zeros(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for group in text.split_inclusive(['.', ':']) {
        let rest = group.trim_start_matches('0');
        if rest.len() < group.len() && !rest.starts_with(|c: char| c.is_ascii_hexdigit()) {
            plain.push('0');
        }
        plain.push_str(rest);
    }
    plain
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use super::*;

    #[test]
    fn legacy_spellings_mean_what_kubernetes_takes_them_to_mean() {
        for (text, canonical) in [
            (" 192.0.2.0/24\t", "192.0.2.0/24"),
            ("192.0.2.77/24", "192.0.2.0/24"),
            ("198.051.100.000/024", "198.51.100.0/24"),
            ("0010.0.0.0/8", "10.0.0.0/8"),
            ("::ffff:192.0.2.0/120", "192.0.2.0/24"),
            ("::FFFF:c000:0200/120", "192.0.2.0/24"),
            ("::ffff:010.0.0.0/104", "10.0.0.0/8"),
            ("::ffff:0:0/96", "0.0.0.0/0"),
            ("::ffff:192.0.2.0/64", "::/64"),
            ("2001:DB8:0::/32", "2001:db8::/32"),
            ("02001:db8::/32", "2001:db8::/32"),
            ("255.255.255.255/32", "255.255.255.255/32"),
        ] {
            assert_eq!(parse_range(text), canonical.parse().ok(), "{text}");
        }
    }

    #[test]
    fn a_prefix_length_that_lost_a_digit_is_too_wide() {
        for (text, covered) in [
            ("198.51.100.0/2", "192.0.0.0/2"),
            ("198.51.100.7/3", "192.0.0.0/3"),
            ("198.51.100.7/0", "0.0.0.0/0"),
            ("10.0.0.0/1", "0.0.0.0/1"),
            ("172.16.0.0/1", "128.0.0.0/1"),
            ("203.0.113.0/8", "203.0.0.0/8"),
            ("192.168.1.0/16", "192.168.0.0/16"),
            ("2001:db8::/3", "2000::/3"),
            ("2001:db8:1::/32", "2001:db8::/32"),
            ("::ffff:192.0.2.0/24", "::/24"),
        ] {
            assert_eq!(too_wide(text), covered.parse().ok(), "{text}");
        }
        for text in [
            "192.0.2.77/24",
            "192.0.3.7/23",
            "10.0.0.1/8",
            "192.0.0.0/2",
            "0.0.0.0/0",
            "2000::/3",
            "2001:db8::1/64",
            "2001:db8::1/128",
            "::ffff:192.0.2.0/120",
            "192.0.2.1/4294967295",
        ] {
            assert_eq!(too_wide(text), None, "{text}");
        }
    }

    #[test]
    fn near_misses_are_not_ranges() {
        for text in [
            "",
            "/",
            "192.0.2.1",
            "192.0.2.0/",
            "192.0.2/24",
            "192.0.2.0/33",
            "192.0.2.0/+8",
            "192.0.2.0/-0",
            "192.0.2.0 /24",
            "192.0.2.0/ 24",
            "192.0.2.256/24",
            "0x0a.0.0.0/8",
            "192.0.2.0/255.255.255.0",
            "192.0.2.0/24,198.51.100.0/24",
            "fe80::%eth0/64",
            "::/129",
            "[::]/0",
        ] {
            assert_eq!(parse_range(text), None, "{text}");
        }
    }

    #[test]
    fn every_spelling_of_a_range_gives_the_same_range() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (address, length) = (Ipv4Addr::from(random.u32(..)), random.u8(..=32));
            let [a, b, c, d] = address.octets();
            let expected = IpNet::new(address.into(), length).unwrap().trunc();
            for text in [
                format!(" {address}/{length}\n"),
                format!("{a:03}.{b:04}.{c:02}.{d}/{length:03}"),
                format!("::ffff:{address}/{}", length + 96),
            ] {
                assert_eq!(parse_range(&text), Some(expected), "{text}");
            }
            assert_eq!(
                parse_address(&format!("::ffff:{a:03}.{b}.{c}.{d:03}")),
                Some(address.into())
            );

            let (address, length) = (Ipv6Addr::from(random.u128(..)), random.u8(..=128));
            let groups = address.segments().map(|group| format!("{group:05X}"));
            assert_eq!(
                parse_range(&format!("{}/{length}", groups.join(":"))),
                Some(IpNet::new(address.into(), length).unwrap().trunc())
            );
        }
    }
}

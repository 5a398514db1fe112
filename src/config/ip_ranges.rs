//! Addresses that slotcar must not connect to.
//!
//! Invariant: an IPv4 address is judged the same however it is spelt, also when mapped into IPv6.

use std::net::IpAddr;

use ipnet::IpNet;

/// What the keyword `local` stands for: every address that is not public unicast.
const NOT_PUBLIC: &str = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 \
    192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 \
    ::/3 2001::/23 2001:db8::/32 2002::/16 4000::/2 8000::/1";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IpRanges(Vec<IpNet>);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an IP range; write an address, a range such as 10.0.0.0/8, or local")]
pub struct BadRange(String);

impl IpRanges {
    pub const LOCAL: &str = "local";

    /// Adds an address, a CIDR range or the keyword `local`.
    pub fn add(&mut self, entry: &str) -> Result<(), BadRange> {
        if entry == Self::LOCAL {
            return NOT_PUBLIC.split_whitespace().try_for_each(|range| self.add(range));
        }
        let range = entry.parse().or_else(|_| entry.parse::<IpAddr>().map(IpNet::from));
        self.0.push(range.map_err(|_| BadRange(entry.to_owned()))?);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn rejects(&self, address: IpAddr) -> bool {
        self.0.iter().any(|range| range.contains(&address.to_canonical()))
    }
}

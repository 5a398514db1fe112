//! TCP ports that stay reserved while their server is down.
//!
//! Invariant: no two live `Port`s are equal, in any process. Each holds the UDP port of the same
//! number as its lock, and lies below the range that the kernel hands to outgoing connections.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;

use socket2::{Domain, Socket, Type};

const RANGE: Range<u16> = 12_000..30_000;

pub struct Port {
    number: u16,
    _lock: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        let mut candidates = (0..1000).map(|_| fastrand::u16(RANGE));
        candidates.find_map(|number| Self::claim(number).ok()).expect("no port is free on loopback")
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.number)
    }

    fn claim(number: u16) -> std::io::Result<Self> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, number));
        let lock = UdpSocket::bind(address)?;
        // The probe never listens, so a copy that a concurrent fork holds cannot block the real server.
        let probe = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        probe.set_reuse_address(true)?;
        probe.bind(&address.into())?;
        Ok(Self { number, _lock: lock })
    }
}

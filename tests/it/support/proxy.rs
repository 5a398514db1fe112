//! A TCP proxy on loopback whose link can be cut or stalled.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::port::Port;
use super::wait::{block_on, eventually};

#[derive(Clone, Copy, Default)]
struct Link {
    target: u16,
    refusing: bool,
    stalled: bool,
    /// Connections are numbered from 1 as they are accepted.
    accepted: u64,
    closed_through: u64,
    lost_through: u64,
    /// Connections that send this text are held, once it has been sent `trap_skips` times.
    trap: Option<&'static str>,
    trap_skips: u32,
    trapped: bool,
}

pub struct Proxy {
    link: watch::Sender<Link>,
    bytes: Arc<AtomicU64>,
    _stop: DropGuard,
    port: Port,
}

impl Proxy {
    /// Forwards to a port on loopback.
    pub fn to(target: u16) -> Self {
        let (port, stop, bytes) = (Port::reserve(), CancellationToken::new(), Arc::<AtomicU64>::default());
        let link = watch::Sender::new(Link { target, ..Link::default() });
        block_on(async {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.number())).await.unwrap();
            tokio::spawn(stop.clone().run_until_cancelled_owned(accept(listener, link.clone(), bytes.clone())));
        });
        Self { link, bytes, _stop: stop.drop_guard(), port }
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    pub fn url(&self) -> String {
        self.port.url()
    }

    /// Closes every connection, and each new one until [`Self::heal`].
    pub fn cut(&self) {
        self.link.send_modify(|link| (link.refusing, link.closed_through) = (true, link.accepted));
    }

    /// Keeps connections open but passes nothing on until [`Self::heal`].
    pub fn stall(&self) {
        self.link.send_modify(|link| link.stalled = true);
    }

    /// Leaves the present connections open and silent for good, as a lost route does. New ones work.
    pub fn lose_connections(&self) {
        self.link.send_modify(|link| link.lost_through = link.accepted);
    }

    /// Lets `text` pass `skips` times, then holds each connection that sends it until [`Self::heal`].
    /// Other connections go on, so `hold_at("COPY ", 2)` stops an agent in the middle of its copy.
    pub fn hold_at(&self, text: &'static str, skips: u32) {
        self.link.send_modify(|link| (link.trap, link.trap_skips, link.trapped) = (Some(text), skips, false));
    }

    #[track_caller]
    pub fn wait_until_holding(&self) {
        eventually("the proxy to hold a connection", || self.link.borrow().trapped);
    }

    pub fn heal(&self) {
        self.link.send_modify(|link| (link.refusing, link.stalled, link.trap) = (false, false, None));
    }

    /// Closes every connection, and sends new ones to another port.
    pub fn redirect(&self, target: u16) {
        self.link.send_modify(|link| (link.target, link.closed_through) = (target, link.accepted));
    }

    /// Sends new connections to another port and leaves the present ones, as a load balancer may.
    pub fn divert(&self, target: u16) {
        self.link.send_modify(|link| link.target = target);
    }

    pub fn connections(&self) -> u64 {
        self.link.borrow().accepted
    }

    /// In both directions.
    pub fn bytes_passed(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut();
    }
}

async fn accept(listener: TcpListener, link: watch::Sender<Link>, bytes: Arc<AtomicU64>) {
    while let Ok((near, _)) = listener.accept().await {
        link.send_modify(|link| link.accepted += 1);
        let now = *link.borrow();
        if !now.refusing {
            let relay = Relay { number: now.accepted, link: link.clone(), bytes: bytes.clone() };
            tokio::spawn(relay.run(near, now.target));
        }
    }
}

struct Relay {
    number: u64,
    link: watch::Sender<Link>,
    bytes: Arc<AtomicU64>,
}

impl Relay {
    async fn run(self, mut near: TcpStream, target: u16) -> io::Result<()> {
        let mut far = TcpStream::connect((Ipv4Addr::LOCALHOST, target)).await?;
        near.set_nodelay(true)?;
        far.set_nodelay(true)?;
        let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
        tokio::select! {
            () = self.until(|link| link.closed_through >= self.number) => Ok(()),
            ended = async { tokio::try_join!(self.pump(from_near, to_far), self.pump(from_far, to_near)) } => ended.map(drop),
        }
    }

    async fn pump(&self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> io::Result<()> {
        let mut buffer = vec![0; 16 * 1024];
        loop {
            let read = from.read(&mut buffer).await;
            // A stalled link does not pass on the end of a connection either.
            self.until(|link| !link.stalled && link.lost_through < self.number).await;
            match read? {
                0 => return to.shutdown().await,
                size => {
                    if self.is_trapped(&buffer[..size]) {
                        self.until(|link| link.trap.is_none()).await;
                    }
                    to.write_all(&buffer[..size]).await?;
                    self.bytes.fetch_add(size as u64, Ordering::Relaxed);
                }
            }
        }
    }

    fn is_trapped(&self, bytes: &[u8]) -> bool {
        self.link.send_if_modified(|link| {
            if link.trap.is_none_or(|text| memchr::memmem::find(bytes, text.as_bytes()).is_none()) {
                return false;
            }
            link.trapped = link.trap_skips == 0;
            link.trap_skips = link.trap_skips.saturating_sub(1);
            link.trapped
        })
    }

    async fn until(&self, condition: impl FnMut(&Link) -> bool) {
        self.link.subscribe().wait_for(condition).await.ok();
    }
}

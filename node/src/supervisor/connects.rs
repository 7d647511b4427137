//! Leads a step's TCP connections to its proxy, for programs that know of no proxy.
//!
//! A seccomp filter stops each `connect` until a thread of the supervisor has looked at its address. One that stays
//! in the sandbox goes on untouched. For any other that the proxy admits, the program's socket is exchanged for one
//! that is connected to the proxy. So no port is taken from the job, and no privilege is needed.
//!
//! None of this confines anything. The sandbox has no route out, so a call that slips past reaches nothing.

use super::protocol::ConnectCall;
use super::{PROXY_ADDRESS, is_own_address, sockets};
use crate::base::ipc;
use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc;
use std::time::{Duration, Instant};

const RECEIVE: u32 = 0xc050_2100;
const RESPOND: u32 = 0xc018_2101;
const REPLACE_DESCRIPTOR: u32 = 0x4018_2103;
/// The number by which seccomp knows this machine's own system calls.
const ARCHITECTURE: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };
/// How long a program has to make a connection that a listener was opened for.
const ARRIVAL: Duration = Duration::from_secs(2);
const REMEMBERED_SOCKETS: usize = 1024;

/// Starts the thread that answers for the sandbox's network. With `calls`, it also sees the connections of the calling
/// thread, and of all that this starts from now on.
pub(super) fn serve(listener: UnixListener, calls: Option<OwnedFd>) -> Result<()> {
    // The thread must be there before the filter is, or its own connections would wait for it.
    let (sender, receiver) = mpsc::channel::<Connects>();
    std::thread::Builder::new().stack_size(256 << 10).spawn(move || run(&listener, receiver.recv().ok()))?;
    if let Some(calls) = calls {
        let filter = install_filter().context("its connections cannot be watched")?;
        let _ = sender.send(Connects { filter, proxy: calls.into(), connected: VecDeque::new() });
    }
    Ok(())
}

fn run(listener: &UnixListener, mut connects: Option<Connects>) {
    loop {
        let mut watched = vec![PollFd::new(listener, PollFlags::IN)];
        watched.extend(connects.iter().map(|connects| PollFd::new(&connects.filter, PollFlags::IN)));
        let _ = poll(&mut watched, None);
        let ready: Vec<_> = watched.iter().map(|one| one.revents().contains(PollFlags::IN)).collect();
        if ready[0] {
            let _ = sockets::answer(listener);
        }
        if let Some(connects) = connects.as_mut().filter(|_| ready[1]) {
            connects.answer_one();
        }
    }
}

/// It stops `connect` with an address of the size of IPv4's, of IPv6's, or of `sockaddr_storage`.
fn install_filter() -> io::Result<OwnedFd> {
    let instruction = |code: u32, k, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k };
    let load = |offset| instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset, 0, 0);
    let if_equal = |value, skip, otherwise| {
        instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, value, skip, otherwise)
    };
    let answer = |action| instruction(libc::BPF_RET | libc::BPF_K, action, 0, 0);
    let mut program = [
        load(4),
        if_equal(ARCHITECTURE, 0, 6),
        load(0),
        if_equal(libc::SYS_connect as u32, 0, 4),
        load(32),
        if_equal(16, 3, 0),
        if_equal(28, 2, 0),
        if_equal(128, 1, 0),
        answer(libc::SECCOMP_RET_ALLOW),
        answer(libc::SECCOMP_RET_USER_NOTIF),
    ];
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the program outlives the call, which returns a new descriptor that nothing else owns.
    unsafe {
        match libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) {
            ..0 => Err(io::Error::last_os_error()),
            filter => Ok(OwnedFd::from_raw_fd(filter as i32)),
        }
    }
}

struct Connects {
    filter: OwnedFd,
    proxy: UnixStream,
    /// The inodes of the latest sockets that lead to the proxy. Some programs call `connect` again to see how one stands.
    connected: VecDeque<u64>,
}

/// One stopped `connect` on a TCP socket.
struct Call {
    id: u64,
    process: String,
    descriptor: u32,
    inode: u64,
    is_ipv6: bool,
    address: SocketAddr,
}

impl Call {
    /// `None` for a call that is to go on untouched.
    fn read(stopped: &libc::seccomp_notif) -> Option<Self> {
        let (process, [descriptor, pointer, length, ..]) =
            (format!("/proc/{}", stopped.pid), stopped.data.args);
        let mut bytes = [0; 24];
        File::open(format!("{process}/mem"))
            .ok()?
            .read_exact_at(&mut bytes[..(length as u32).min(24) as usize], pointer)
            .ok()?;
        let is_ipv6 = i32::from(u16::from_ne_bytes([bytes[0], bytes[1]])) == libc::AF_INET6;
        let host = match i32::from(u16::from_ne_bytes([bytes[0], bytes[1]])) {
            libc::AF_INET => IpAddr::from(<[u8; 4]>::try_from(&bytes[4..8]).ok()?),
            libc::AF_INET6 => Ipv6Addr::from(<[u8; 16]>::try_from(&bytes[8..]).ok()?).to_canonical(),
            _ => return None,
        };
        let address = SocketAddr::new(host, u16::from_be_bytes([bytes[2], bytes[3]]));
        if is_own_address(host) && address != PROXY_ADDRESS {
            return None;
        }
        let (socket, mut protocol) = (format!("{process}/fd/{}", descriptor as u32), [0; 32]);
        let length = rustix::fs::getxattr(&socket, "system.sockprotoname", &mut protocol[..]).ok()?;
        let (descriptor, inode) = (descriptor as u32, fs::metadata(socket).ok()?.ino());
        protocol[..length].starts_with(b"TCP").then_some(Self {
            id: stopped.id,
            process,
            descriptor,
            inode,
            is_ipv6,
            address,
        })
    }

    fn open_flags(&self) -> Option<i32> {
        let info = fs::read_to_string(format!("{}/fdinfo/{}", self.process, self.descriptor)).ok()?;
        i32::from_str_radix(info.lines().find_map(|line| line.strip_prefix("flags:"))?.trim(), 8).ok()
    }

    /// Whether an epoll set has the socket already, and so would never hear of one that took its place.
    fn is_polled(&self) -> bool {
        let mark = format!(" ino:{:x} ", self.inode);
        fs::read_dir(format!("{}/fd", self.process)).into_iter().flatten().flatten().any(|entry| {
            let info =
                || fs::read_to_string(format!("{}/fdinfo/{}", self.process, entry.file_name().display()));
            fs::read_link(entry.path()).is_ok_and(|target| target.as_os_str() == "anon_inode:[eventpoll]")
                && info().is_ok_and(|info| info.contains(&mark))
        })
    }

    /// Whether a connection from that address is from this socket, and not from a service in the same network.
    fn is_at(&self, peer: SocketAddr) -> bool {
        let SocketAddr::V4(peer) = peer else { return false };
        let local = format!("{:08X}:{:04X}", u32::from_ne_bytes(peer.ip().octets()), peer.port());
        let table = fs::read_to_string(if self.is_ipv6 { "/proc/net/tcp6" } else { "/proc/net/tcp" })
            .unwrap_or_default();
        let mut rows = table.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        rows.any(|row| row.len() > 9 && row[1].ends_with(&local) && row[9].parse() == Ok(self.inode))
    }
}

impl Connects {
    fn request<T>(&self, request: u32, argument: &mut T) -> io::Result<()> {
        // SAFETY: each caller gives the structure that its request is defined with.
        match unsafe { libc::ioctl(self.filter.as_raw_fd(), request as _, std::ptr::from_mut(argument)) } {
            ..0 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }

    /// With `None`, the kernel goes on with the call. This fails only if the program has gone.
    fn respond(&self, id: u64, result: Option<Result<(), Errno>>) {
        let error = result.and_then(Result::err).map_or(0, |error| -error.raw_os_error());
        let flags = if result.is_none() { libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32 } else { 0 };
        let _ = self.request(RESPOND, &mut libc::seccomp_notif_resp { id, val: 0, error, flags });
    }

    fn answer_one(&mut self) {
        // SAFETY: all zeroes is a valid value, and the kernel demands it.
        let mut stopped: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        if self.request(RECEIVE, &mut stopped).is_err() {
            return;
        }
        match Call::read(&stopped).filter(|call| !self.connected.contains(&call.inode)) {
            Some(call) if self.may_connect(call.address) => {
                if self.lead_to_proxy(&call).is_err() {
                    self.respond(call.id, Some(Err(Errno::CONNREFUSED)));
                }
            }
            // A server of the job's own that listens on every address must not answer for that name.
            Some(call) if super::stands_for_a_name(call.address.ip()) => {
                self.respond(call.id, Some(Err(Errno::CONNREFUSED)))
            }
            _ => self.respond(stopped.id, None),
        }
    }

    fn may_connect(&self, address: SocketAddr) -> bool {
        let answer = ipc::send(&self.proxy, &ConnectCall::MayConnect(address), &[])
            .and_then(|()| ipc::receive(&self.proxy));
        matches!(answer, Ok(Some((true, _))))
    }

    fn lead_to_proxy(&mut self, call: &Call) -> Result<()> {
        let at_its_address = (call.address.ip().is_loopback() && call.is_polled())
            .then(|| TcpListener::bind(call.address).ok());
        let (inode, other_end) = match at_its_address.flatten() {
            Some(listener) => {
                self.respond(call.id, None);
                (call.inode, accept_from(&listener, |peer| call.is_at(peer))?)
            }
            None => self.replace_socket(call)?,
        };
        self.connected.truncate(REMEMBERED_SOCKETS);
        self.connected.push_front(inode);
        ipc::send(&self.proxy, &ConnectCall::Connected(call.address), &[other_end.as_fd()])
    }

    /// Returns the inode of the program's new socket, and the other end of it.
    fn replace_socket(&self, call: &Call) -> Result<(u64, TcpStream)> {
        let host = match call.address.ip() {
            IpAddr::V4(host) if host.is_loopback() => host,
            _ => Ipv4Addr::LOCALHOST,
        };
        let listener = TcpListener::bind((host, 0))?;
        let host = if call.is_ipv6 { host.to_ipv6_mapped().into() } else { IpAddr::from(host) };
        let socket = TcpStream::connect((host, listener.local_addr()?.port()))?;
        let local = socket.local_addr()?;
        let other_end =
            accept_from(&listener, |peer| peer == SocketAddr::new(local.ip().to_canonical(), local.port()))?;
        let flags = call.open_flags().context("the program has gone")?;
        socket.set_nonblocking(flags & libc::O_NONBLOCK != 0)?;
        socket.set_nodelay(true)?;
        let mut exchange = libc::seccomp_notif_addfd {
            id: call.id,
            flags: libc::SECCOMP_ADDFD_FLAG_SETFD as u32,
            srcfd: socket.as_raw_fd() as u32,
            newfd: call.descriptor,
            newfd_flags: (flags & libc::O_CLOEXEC) as u32,
        };
        // A signal for the supervisor interrupts this.
        while let Err(error) = self.request(REPLACE_DESCRIPTOR, &mut exchange) {
            anyhow::ensure!(error.kind() == io::ErrorKind::Interrupted, error);
        }
        self.respond(call.id, Some(Ok(())));
        Ok((rustix::fs::fstat(&socket)?.st_ino, other_end))
    }
}

fn accept_from(listener: &TcpListener, is_expected: impl Fn(SocketAddr) -> bool) -> Result<TcpStream> {
    listener.set_nonblocking(true)?;
    let began = Instant::now();
    while let Some(left) = ARRIVAL.checked_sub(began.elapsed()) {
        match listener.accept() {
            Ok((stream, peer)) if is_expected(peer) => return Ok(stream),
            _ => drop(poll(
                &mut [PollFd::new(listener, PollFlags::IN)],
                Timespec::try_from(left).ok().as_ref(),
            )),
        }
    }
    bail!("the program did not connect")
}

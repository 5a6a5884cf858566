//! The system calls that neither std nor socket2 wraps. All of the crate's `unsafe` is here.

use std::ffi::CString;
use std::io;
use std::mem::{size_of, zeroed, ManuallyDrop};
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{from_mut, from_ref, null_mut};

use libc::{c_int, cmsghdr, iovec, mmsghdr};
use socket2::Socket;

/// The most messages that one call moves.
pub const BATCH: usize = 32;

fn check(result: c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// Keeps keys out of core files, and other processes of the same user out of our memory.
pub fn forbid_core_dumps() -> io::Result<()> {
    // SAFETY: takes no pointer.
    check(unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) }).map(drop)
}

/// Waking this thread no longer pushes another off its core, so OVS finishes a batch before we start on it.
pub fn prefer_batches() {
    // SAFETY: all zeros is a valid sched_param, which the kernel only reads. If it refuses, we are only slower.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &zeroed()) };
}

/// Compiles `work` for AVX2 too, and runs that where the processor has it. Arm's vectors are always there.
#[inline(never)]
pub fn with_wide_vectors<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        unsafe fn widely<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has AVX2.
        return unsafe { widely(work) };
    }
    work()
}

pub fn interface_index(name: &str) -> io::Result<u32> {
    let name = CString::new(name)?;
    // SAFETY: `name` is a C string that outlives the call.
    match unsafe { libc::if_nametoindex(name.as_ptr()) } {
        0 => Err(io::Error::last_os_error()),
        index => Ok(index),
    }
}

/// As `ip link set txqueuelen` does.
pub fn set_queue_length(socket: &Socket, interface: u32, frames: c_int) -> io::Result<()> {
    // SAFETY: all zeros is a valid ifreq, which has room for any interface's name and outlives both calls.
    unsafe {
        let mut request: libc::ifreq = zeroed();
        request.ifr_ifru.ifru_ifindex = interface as c_int;
        check(libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFNAME as _, &mut request))?;
        request.ifr_ifru.ifru_metric = frames; // the same int as ifr_qlen
        check(libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFTXQLEN as _, &request)).map(drop)
    }
}

fn set_raw_option<T>(socket: &Socket, level: c_int, name: c_int, value: &T) -> io::Result<()> {
    let length = size_of::<T>() as libc::socklen_t;
    // SAFETY: the kernel only reads, and `value` has `length` bytes.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, from_ref(value).cast(), length) }).map(drop)
}

pub fn set_option(socket: &Socket, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    set_raw_option(socket, level, name, &value)
}

/// Attaches a classic BPF program, each instruction being (code, jump if true, jump if false, constant).
pub fn attach_program(socket: &Socket, option: c_int, program: &[(u32, u8, u8, u32)]) -> io::Result<()> {
    let mut code: Vec<_> =
        program.iter().map(|&(code, jt, jf, k)| libc::sock_filter { code: code as u16, jt, jf, k }).collect();
    let program = libc::sock_fprog { len: code.len() as u16, filter: code.as_mut_ptr() };
    set_raw_option(socket, libc::SOL_SOCKET, option, &program)
}

pub fn bind_to_interface(socket: &Socket, index: u32) -> io::Result<()> {
    // SAFETY: all zeros is a valid sockaddr_ll.
    let mut address: libc::sockaddr_ll = unsafe { zeroed() };
    address.sll_family = libc::AF_PACKET as u16;
    address.sll_protocol = (libc::ETH_P_ALL as u16).to_be();
    address.sll_ifindex = index as c_int;
    let length = size_of::<libc::sockaddr_ll>() as libc::socklen_t;
    // SAFETY: `address` has `length` bytes.
    check(unsafe { libc::bind(socket.as_raw_fd(), from_ref(&address).cast(), length) }).map(drop)
}

pub fn peer_is_root(socket: &impl AsRawFd) -> io::Result<bool> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: 0 };
    let mut length = size_of::<libc::ucred>() as libc::socklen_t;
    let (fd, value) = (socket.as_raw_fd(), from_mut(&mut peer).cast());
    // SAFETY: the kernel writes at most `length` bytes, which `peer` has.
    check(unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut length) })?;
    Ok(peer.uid == 0)
}

/// Waits until some of the sockets can be read, and says which.
pub fn readable<const N: usize>(sockets: [Option<RawFd>; N]) -> [bool; N] {
    let mut polled = sockets.map(|fd| libc::pollfd { fd: fd.unwrap_or(-1), events: libc::POLLIN, revents: 0 });
    // SAFETY: `polled` has N entries. On failure none is marked, and the caller comes back.
    unsafe { libc::poll(polled.as_mut_ptr(), N as libc::nfds_t, -1) };
    polled.map(|entry| entry.revents != 0)
}

const CONTROL_HEADER: usize = size_of::<cmsghdr>();

/// Ancillary data: a chain of (length, level, kind, value), each aligned like a `usize`.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct Control {
    bytes: [u8; 96],
    length: usize,
}

impl Control {
    pub const EMPTY: Self = Self { bytes: [0; 96], length: 0 };

    fn header(length: usize, level: c_int, kind: c_int) -> impl Iterator<Item = u8> {
        length.to_ne_bytes().into_iter().chain(level.to_ne_bytes()).chain(kind.to_ne_bytes())
    }

    pub fn with(mut self, level: c_int, kind: c_int, value: &[u8]) -> Self {
        let length = CONTROL_HEADER + value.len();
        let entry = Self::header(length, level, kind).chain(value.iter().copied());
        self.bytes[self.length..].iter_mut().zip(entry).for_each(|(place, byte)| *place = byte);
        self.length += length.next_multiple_of(size_of::<usize>());
        assert!(self.length <= self.bytes.len());
        self
    }

    pub fn sent_from(address: IpAddr) -> Self {
        let mut info = [0; 20];
        match address {
            IpAddr::V4(address) => {
                info[4..8].copy_from_slice(&address.octets());
                Self::EMPTY.with(libc::SOL_IP, libc::IP_PKTINFO, &info[..12])
            }
            IpAddr::V6(address) => {
                info[..16].copy_from_slice(&address.octets());
                Self::EMPTY.with(libc::SOL_IPV6, libc::IPV6_PKTINFO, &info)
            }
        }
    }

    /// The address that a packet was sent to, if its socket asks for that.
    pub fn sent_to(&self) -> Option<IpAddr> {
        let v4 =
            self.find::<12>(libc::SOL_IP, libc::IP_PKTINFO).map(|info| [info[8], info[9], info[10], info[11]].into());
        v4.or_else(|| self.find::<16>(libc::SOL_IPV6, libc::IPV6_PKTINFO).map(IpAddr::from))
    }

    pub fn find<const N: usize>(&self, level: c_int, kind: c_int) -> Option<[u8; N]> {
        let mut rest = self.bytes.get(..self.length)?;
        loop {
            let length = usize::from_ne_bytes(*rest.first_chunk()?);
            let value = rest.get(CONTROL_HEADER..length)?;
            if Self::header(length, level, kind).eq(rest[..CONTROL_HEADER].iter().copied()) {
                return value.first_chunk().copied();
            }
            rest = rest.get(length.next_multiple_of(size_of::<usize>())..)?;
        }
    }
}

fn messages(parts: &mut [iovec; BATCH]) -> [mmsghdr; BATCH] {
    // SAFETY: all zeros is a valid mmsghdr.
    let mut messages: [mmsghdr; BATCH] = unsafe { zeroed() };
    for (message, part) in messages.iter_mut().zip(parts) {
        (message.msg_hdr.msg_iov, message.msg_hdr.msg_iovlen) = (part, 1);
    }
    messages
}

const NO_PART: iovec = iovec { iov_base: null_mut(), iov_len: 0 };

/// Room to receive one batch, allocated once.
pub struct Inbox(Vec<(Box<[u8]>, Control, Sender)>);

/// Has room for either family's address, and keeps the family in the same place for both.
#[derive(Clone, Copy)]
pub struct Sender(libc::sockaddr_in6);

impl Sender {
    fn unknown() -> Self {
        // SAFETY: all zeros is a valid sockaddr_in6.
        Self(unsafe { zeroed() })
    }

    pub fn address(&self) -> Option<SocketAddr> {
        let Self(raw) = self;
        let port = u16::from_be(raw.sin6_port);
        match raw.sin6_family.into() {
            // An IPv4 address lies where an IPv6 one has its flow label.
            libc::AF_INET => Some((raw.sin6_flowinfo.to_ne_bytes(), port).into()),
            libc::AF_INET6 => Some(SocketAddrV6::new(raw.sin6_addr.s6_addr.into(), port, 0, raw.sin6_scope_id).into()),
            _ => None,
        }
    }
}

impl Inbox {
    pub fn new(largest: usize) -> Self {
        Self((0..BATCH).map(|_| (vec![0; largest].into(), Control::EMPTY, Sender::unknown())).collect())
    }

    /// Up to `most` of the messages that are waiting. One that did not fit comes out empty.
    pub fn receive(&mut self, socket: &Socket, most: usize) -> impl Iterator<Item = (&mut [u8], &Control, &Sender)> {
        let mut parts = [NO_PART; BATCH];
        let most = most.min(BATCH);
        for (part, (buffer, ..)) in parts.iter_mut().zip(&mut self.0).take(most) {
            *part = iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        }
        let mut messages = messages(&mut parts);
        for (message, (_, control, sender)) in messages.iter_mut().zip(&mut self.0).take(most) {
            message.msg_hdr.msg_namelen = size_of::<libc::sockaddr_in6>() as _;
            message.msg_hdr.msg_name = from_mut(&mut sender.0).cast();
            message.msg_hdr.msg_controllen = control.bytes.len() as _;
            message.msg_hdr.msg_control = control.bytes.as_mut_ptr().cast();
        }
        let (fd, flags) = (socket.as_raw_fd(), libc::MSG_DONTWAIT as _);
        // SAFETY: every pointer leads into `self` or `parts`, with its true length, and both outlive the call.
        let count = check(unsafe { libc::recvmmsg(fd, messages.as_mut_ptr(), most as _, flags, null_mut()) });
        self.0.iter_mut().zip(messages).take(count.unwrap_or(0)).map(|((buffer, control, sender), message)| {
            control.length = message.msg_hdr.msg_controllen as _;
            let whole = message.msg_hdr.msg_flags & libc::MSG_TRUNC == 0;
            (&mut buffer[..if whole { message.msg_len as usize } else { 0 }], &*control, &*sender)
        })
    }
}

/// Sends up to `BATCH` messages without waiting, and returns how many went before the first that failed.
pub fn send_many<'a>(
    socket: &Socket,
    contents: impl Iterator<Item = &'a [u8]>,
    envelope: Option<(&socket2::SockAddr, &Control)>,
) -> io::Result<usize> {
    let (mut parts, mut count) = ([NO_PART; BATCH], 0);
    for (part, content) in parts.iter_mut().zip(contents) {
        *part = iovec { iov_base: content.as_ptr().cast_mut().cast(), iov_len: content.len() };
        count += 1;
    }
    let mut messages = messages(&mut parts);
    if let Some((to, control)) = envelope {
        for mmsghdr { msg_hdr: header, .. } in &mut messages {
            (header.msg_name, header.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.len());
            header.msg_control = control.bytes.as_ptr().cast_mut().cast();
            header.msg_controllen = control.length as _;
        }
    }
    // SAFETY: the kernel only reads through these pointers, whose targets are borrowed for the whole call.
    check(unsafe { libc::sendmmsg(socket.as_raw_fd(), messages.as_mut_ptr(), count, libc::MSG_DONTWAIT as _) })
}

/// Keeps a value in one place and overwrites it when dropped. ring does not do that for its expanded keys.
pub struct Wiped<T>(Box<ManuallyDrop<T>>);

impl<T> Wiped<T> {
    pub fn new(value: T) -> Self {
        Self(Box::new(ManuallyDrop::new(value)))
    }
}

impl<T> Deref for Wiped<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Drop for Wiped<T> {
    fn drop(&mut self) {
        // SAFETY: the value is dropped once and never read again; the box then only frees its memory.
        unsafe {
            ManuallyDrop::drop(&mut *self.0);
            zeroize::zeroize_flat_type(from_mut(&mut *self.0));
        }
    }
}

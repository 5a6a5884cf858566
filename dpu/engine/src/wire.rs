//! One worker's sockets on the underlay: ESP in UDP and raw, over IPv4 and IPv6.

use std::cell::Cell;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::slice::ChunksMut;

use libc::{BPF_ABS, BPF_B, BPF_IND, BPF_LD, BPF_LDX, BPF_MSH, BPF_W, SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP};
use socket2::{Domain, Protocol, SockAddr, Socket, Type};

use crate::counters::Cause;
use crate::roaming::Ends;
use crate::seal::Burst;
use crate::sys::{self, Control, Sender, BATCH};
use crate::table::{Encapsulation, Route};
use crate::unseal::Outer;
use crate::worker::{Instruction, Share};

const LOAD_SPI: &[Instruction] = &[(BPF_LD | BPF_W | BPF_ABS, 0, 0, 0)];
const LOAD_SPI_BEHIND_IPV4: &[Instruction] =
    &[(BPF_LDX | BPF_B | BPF_MSH, 0, 0, 0), (BPF_LD | BPF_W | BPF_IND, 0, 0, 0)];
pub type Kind = (bool, Encapsulation);
pub const FIXED: &[Kind] =
    &[(false, Encapsulation::Udp), (true, Encapsulation::Udp), (false, Encapsulation::Raw), (true, Encapsulation::Raw)];
pub const ROAMING: &[Kind] = &[(false, Encapsulation::Roaming), (true, Encapsulation::Roaming)];

pub struct Wire {
    pub socket: Socket,
    is_v6: bool,
    encapsulation: Encapsulation,
    port: u16,
    /// The traffic class and priority that the socket has now.
    marking: Cell<(u8, u32)>,
}

impl Wire {
    /// None on a kernel without this address family.
    pub fn open((is_v6, encapsulation): Kind, port: u16, share: Share) -> io::Result<Option<Self>> {
        let domain = if is_v6 { Domain::IPV6 } else { Domain::IPV4 };
        let (socket, port) = match encapsulation {
            Encapsulation::Udp | Encapsulation::Roaming => (Socket::new(domain, Type::DGRAM, None), port),
            Encapsulation::Raw => (Socket::new(domain, Type::RAW, Some(Protocol::from(libc::IPPROTO_ESP))), 0),
        };
        let socket = match socket {
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => return Ok(None),
            other => other?,
        };
        share.widen(&socket)?;
        // "Probe" never fragments, and ignores ICMP that claims a smaller path, which anyone can forge.
        if is_v6 {
            sys::set_option(&socket, SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE)?;
            sys::set_option(&socket, SOL_IPV6, libc::IPV6_DONTFRAG, 1)?;
            sys::set_option(&socket, SOL_IPV6, libc::IPV6_RECVTCLASS, 1)?;
        } else {
            sys::set_option(&socket, SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)?;
            sys::set_option(&socket, SOL_IP, libc::IP_RECVTOS, 1)?;
        }
        match encapsulation {
            Encapsulation::Raw => {
                share.filter(&socket, if is_v6 { LOAD_SPI } else { LOAD_SPI_BEHIND_IPV4 }, 1, &[0])?
            }
            Encapsulation::Udp | Encapsulation::Roaming => {
                let (level, name) = if is_v6 { (SOL_IPV6, libc::IPV6_RECVPKTINFO) } else { (SOL_IP, libc::IP_PKTINFO) };
                sys::set_option(&socket, level, name, (encapsulation == Encapsulation::Roaming).into())?;
                sys::set_option(&socket, SOL_UDP, libc::UDP_GRO, 1)?;
                // Choosing among a group costs something for each packet, even in a group of one.
                socket.set_reuse_port(share.of > 1)?;
                bind_any(&socket, is_v6, port)?;
                if share.of > 1 {
                    share.steer_group(&socket, LOAD_SPI)?;
                }
            }
        }
        Ok(Some(Self { socket, is_v6, encapsulation, port, marking: Cell::default() }))
    }

    /// By whichever of the wires suits the tunnel.
    pub fn send_by(wires: &[Self], burst: &Burst) {
        let Route { local, remote, encapsulation } = burst.tunnel.settings.route;
        let count = |cause| burst.tunnel.drops.add(cause, burst.bytes.len().div_ceil(burst.packet_size));
        let heard = match encapsulation {
            Encapsulation::Roaming => match burst.tunnel.whereabouts.get() {
                None => return count(Cause::PeerUnheard),
                known => known,
            },
            _ => None,
        };
        let kind = (heard.map_or(remote, |ends| ends.remote.ip()).is_ipv6(), encapsulation);
        match wires.iter().find(|wire| (wire.is_v6, wire.encapsulation) == kind) {
            Some(wire) => wire.send(burst, heard.unwrap_or(Ends { local, remote: (remote, wire.port).into() })),
            None => count(Cause::SendFailed),
        }
    }

    /// Splits what one receive gave into ESP packets, which came under the same headers.
    pub fn packets<'a>(&self, message: &'a mut [u8], control: &Control, sender: &Sender) -> (ChunksMut<'a, u8>, Outer) {
        let class = match self.is_v6 {
            true => control.find(SOL_IPV6, libc::IPV6_TCLASS).map(|class| u32::from_ne_bytes(class) as u8),
            false => control.find(SOL_IP, libc::IP_TOS).map(u8::from_ne_bytes),
        };
        let ip_header = match (self.is_v6, self.encapsulation, message.first()) {
            (false, Encapsulation::Raw, Some(first)) => message.len().min(4 * usize::from(first & 0xf)),
            _ => 0,
        };
        let size = control.find(SOL_UDP, libc::UDP_GRO).map_or(message.len(), |size| u32::from_ne_bytes(size) as usize);
        let ends = control.sent_to().and_then(|local| Some(Ends { local, remote: sender.address()? }));
        (message[ip_header..].chunks_mut(size.max(1)), Outer { ecn: class.unwrap_or(0) & 3, ends })
    }

    fn send(&self, burst: &Burst, ends: Ends) {
        let settings = &burst.tunnel.settings;
        let to = SockAddr::from(ends.remote);
        let from = Control::sent_from(ends.local);
        let mut packets = burst.bytes.chunks(burst.packet_size);
        let mut outcome = self.mark(burst.traffic_class, settings.priority);
        if outcome.is_ok() && self.encapsulation != Encapsulation::Raw && packets.len() > 1 {
            let segmented = from.with(SOL_UDP, libc::UDP_SEGMENT, &(burst.packet_size as u16).to_ne_bytes());
            match sys::send_many(&self.socket, [burst.bytes].into_iter(), Some((&to, &segmented))) {
                Ok(_) => return,
                // Older kernels cannot segment for a device without checksum offload.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL)) => {}
                Err(error) => outcome = Err(error),
            }
        }
        while outcome.is_ok() && packets.len() > 0 {
            outcome = sys::send_many(&self.socket, packets.clone().take(BATCH), Some((&to, &from)))
                .map(|sent| packets.by_ref().take(sent).for_each(drop));
        }
        if let Err(error) = outcome {
            let cause = if error.raw_os_error() == Some(libc::EMSGSIZE) { Cause::Oversize } else { Cause::SendFailed };
            burst.tunnel.drops.add(cause, packets.len());
        }
    }

    /// Set on the socket, and in this order, because an IPv4 traffic class overwrites the priority.
    fn mark(&self, class: u8, priority: u32) -> io::Result<()> {
        if self.marking.get() != (class, priority) {
            let (level, name) = if self.is_v6 { (SOL_IPV6, libc::IPV6_TCLASS) } else { (SOL_IP, libc::IP_TOS) };
            sys::set_option(&self.socket, level, name, class.into())?;
            sys::set_option(&self.socket, SOL_SOCKET, libc::SO_PRIORITY, priority as i32)?;
            self.marking.set((class, priority));
        }
        Ok(())
    }
}

fn bind_any(socket: &Socket, is_v6: bool, port: u16) -> io::Result<()> {
    let any: IpAddr = if is_v6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    if is_v6 {
        socket.set_only_v6(true)?;
    }
    socket.bind(&SocketAddr::new(any, port).into())
}

/// While these sockets are open, ESP that arrives in UDP on the port goes to the kernel's own SAs.
pub fn give_port_to_kernel(port: u16) -> io::Result<Vec<Socket>> {
    const ESP_IN_UDP: i32 = 2;
    let mut sockets = Vec::new();
    for (is_v6, domain) in [(false, Domain::IPV4), (true, Domain::IPV6)] {
        let socket = match Socket::new(domain, Type::DGRAM, None) {
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => continue,
            other => other?,
        };
        bind_any(&socket, is_v6, port)?;
        sys::set_option(&socket, SOL_UDP, libc::UDP_ENCAP, ESP_IN_UDP)?;
        sockets.push(socket);
    }
    Ok(sockets)
}

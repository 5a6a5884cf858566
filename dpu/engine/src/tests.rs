//! Properties of the packet path, without sockets. tests/engine checks the bytes against other programs.

use std::collections::HashSet;
use std::os::unix::net::UnixDatagram;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::checksum::Sum;
use crate::counters::Cause;
use crate::frame::{put, Ip, Offloads, Tcp, MACS, VLAN_TAG};
use crate::harness::{coalesce, dropped, from_peer, from_tenant, looped, open_all, seal, MTU, PORT, TAG};
use crate::intake::{Debt, Round};
use crate::replay::{Window, WINDOW};
use crate::roaming::Ends;
use crate::sys::Inbox;
use crate::unseal::{unseal, Outer};

/// A frame as a TCP stack hands it to a device that segments.
fn offloaded_tcp(is_v6: bool, sequence: u32, payload: &[u8], segment_size: usize) -> (Offloads, Vec<u8>) {
    let ip = match is_v6 {
        true => [&[0x86, 0xdd, 0x60, 0x20, 0, 0, 0, 0, 6, 64][..], &[0xfd; 32]].concat(),
        false => vec![8, 0, 0x45, 2, 0, 0, 0xff, 0xfe, 0x40, 0, 64, 6, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2],
    };
    let rest_of_tcp = [0, 0, 0, 1, 0x50, Tcp::ACK | Tcp::PSH, 1, 0, 0, 0, 0, 0];
    let mut frame = [&[2; MACS][..], &ip, &[0, 80, 0, 81], &sequence.to_be_bytes(), &rest_of_tcp, payload].concat();
    let tcp = Tcp::find(&frame).unwrap();
    tcp.ip.set_length(&mut frame);
    let sum = tcp.pseudo_header(&frame);
    put(&mut frame, tcp.start + Tcp::CHECKSUM, &sum.partial());
    let segmentation = if is_v6 { Offloads::TCP_V6 } else { Offloads::TCP_V4 };
    (Offloads { checksum: Some((tcp.start, Tcp::CHECKSUM)), segmentation, headers: tcp.payload, segment_size }, frame)
}

fn damaged_tcp() -> impl Strategy<Value = (Offloads, Vec<u8>)> {
    (any::<bool>(), 0..3000usize, vec((0..90usize, any::<u8>()), 0..4), 0..3100usize).prop_map(
        |(is_v6, length, damage, keep)| {
            let (offloads, frame) = offloaded_tcp(is_v6, 0, &vec![1; length], 1000);
            let mut message = [&[0; Offloads::LENGTH], &frame[..]].concat();
            offloads.write(&mut message);
            for (at, byte) in damage {
                let at = at % message.len();
                message[at] = byte;
            }
            let (offloads, frame) = message.split_first_chunk().unwrap();
            (Offloads::parse(offloads), frame[..keep.min(frame.len())].to_vec())
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(500) })]

    #[test]
    fn the_checksum_agrees_with_the_obvious_one(bytes in vec(any::<u8>(), 0..700)) {
        let words = bytes.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0)));
        let obvious = words.fold(0, |sum, word| ((sum + word) & 0xffff) + ((sum + word) >> 16));
        prop_assert_eq!(Sum::default().add(&bytes).partial(), (obvious as u16).to_be_bytes());
    }

    #[test]
    fn the_window_agrees_with_a_set(
        start in prop_oneof![0..100u64, (1u64 << 32) - 5000..1 << 32],
        steps in vec(prop_oneof![-70..70i64, -5000..5000i64], 1..300),
    ) {
        let (mut window, mut seen, mut newest) = (Window::after(start), HashSet::new(), start);
        for step in steps {
            let sequence = newest.saturating_add_signed(step);
            let fresh = sequence > start && sequence + WINDOW > newest && seen.insert(sequence);
            prop_assert_eq!(window.extend(sequence as u32), sequence);
            prop_assert_eq!(window.is_fresh(sequence), fresh);
            if fresh {
                window.record(sequence);
                newest = newest.max(sequence);
            }
        }
    }

    #[test]
    fn tcp_is_cut_to_fit_and_joined_again(
        is_v6: bool, sequence: u32, length in 2000..64000usize, size in 100..9000usize,
    ) {
        let (table, payload) = (looped(), (0..length).map(|at| (at % 251) as u8).collect::<Vec<_>>());
        let (offloads, frame) = offloaded_tcp(is_v6, sequence, &payload, size);
        let segments = open_all(&table, seal(&table, offloads, &frame));
        for segment in &segments {
            let tcp = Tcp::find(segment).unwrap();
            prop_assert!(segment.len() <= 14 + MTU && tcp.ip.fills(segment));
            prop_assert!(tcp.ip.checksum_is_right(segment) && tcp.sum(segment).is_right());
        }
        let joined = coalesce(&segments);
        prop_assert_eq!(joined.len(), 1);
        prop_assert!(joined[0].1 == frame);
        prop_assert_eq!(joined[0].0.segment_size, size.min(14 + MTU - offloads.headers));
    }

    #[test]
    fn a_damaged_segment_is_never_joined(is_v6: bool, which in 0..3usize, at in 0..1000usize, flip in 1..=255u8) {
        let table = looped();
        let (offloads, frame) = offloaded_tcp(is_v6, 0, &[7; 3000], 1000);
        let mut segments = open_all(&table, seal(&table, offloads, &frame));
        // Half of the cases hit the headers.
        segments[which][if at % 2 == 0 { at / 2 % offloads.headers } else { at }] ^= flip;
        prop_assert!(coalesce(&segments).contains(&(Offloads::default(), segments[which].clone())));
    }

    #[test]
    fn any_frame_is_carried_or_counted((offloads, frame) in damaged_tcp()) {
        let mut message = [&[0; Offloads::LENGTH], &frame[..]].concat();
        offloads.write(&mut message);
        from_tenant(&message);
    }

    #[test]
    fn a_changed_packet_is_dropped_and_does_not_move_the_window(at in 0..108usize, flip in 1..=255u8, cut: bool) {
        let table = looped();
        let packet = seal(&table, Offloads::default(), &[9; 60]).remove(0);
        let mut changed = packet.clone();
        if cut { changed.truncate(at) } else { changed[at] ^= flip }
        prop_assert!(unseal(&table, PORT, &mut changed, &Outer::default()).is_none());
        prop_assert_eq!(dropped(&table), 1);
        prop_assert!(unseal(&table, PORT, &mut packet.clone(), &Outer::default()).is_some());
        prop_assert!(unseal(&table, PORT, &mut packet.clone(), &Outer::default()).is_none());
    }

    /// Each packet comes from a port of its own, in any order, and some are forged or replayed.
    #[test]
    fn a_roaming_peer_is_where_its_newest_sound_packet_came_from(arrivals in vec((0..8usize, any::<bool>()), 1..30)) {
        let table = looped();
        let packets: Vec<_> = (0..8).map(|_| seal(&table, Offloads::default(), &[9; 60]).remove(0)).collect();
        let mut newest = None;
        for (port, (which, is_forged)) in arrivals.into_iter().enumerate() {
            let ends = Ends { local: [192, 0, 2, 1].into(), remote: ([203, 0, 113, 1], port as u16).into() };
            let mut packet = packets[which].clone();
            packet[40] ^= u8::from(is_forged);
            unseal(&table, PORT, &mut packet, &Outer { ecn: 0, ends: Some(ends) });
            if !is_forged && newest.map_or(true, |(last, _)| which > last) {
                newest = Some((which, ends));
            }
            prop_assert_eq!(table.tunnels[&TAG].whereabouts.get(), newest.map(|(_, ends)| ends));
        }
    }

    #[test]
    fn on_a_narrow_path_sound_tcp_is_cut_and_all_else_stays_whole(is_v6: bool, narrow in 500..1200u16) {
        let mut table = looped();
        let (offloads, frame) = offloaded_tcp(is_v6, 0, &[7; 1300], 1300);
        let mut finished = open_all(&table, seal(&table, offloads, &frame)).remove(0);
        table.tunnels.get_mut(&TAG).unwrap().settings.tcp_mtu = Some(narrow);
        let pieces = open_all(&table, seal(&table, Offloads::default(), &finished));
        prop_assert!(pieces.iter().all(|piece| piece.len() <= 14 + usize::from(narrow)));
        prop_assert!(coalesce(&pieces)[0].1 == frame);
        finished[100] ^= 1;
        prop_assert!(open_all(&table, seal(&table, Offloads::default(), &finished)) == [finished]);
    }

    #[test]
    fn a_peer_with_the_key_can_send_anything(
        (_, frame) in damaged_tcp(), damage in vec((0..16usize, any::<u8>()), 0..2), ecn in 0..4u8,
    ) {
        let length = 16 + frame.len();
        let mut headers = [0, 0, 0x39, 0xc5, (length >> 8) as u8, length as u8, 0, 0, 8, 0, 0, 0, 0, 0, 99, 0];
        damage.into_iter().for_each(|(at, byte)| headers[at] = byte);
        from_peer(&[&[ecn][..], &headers, &frame].concat());
    }
}

#[test]
fn congestion_marks_reach_the_tenant_or_become_a_loss() {
    for is_v6 in [false, true] {
        let table = looped();
        let (offloads, frame) = offloaded_tcp(is_v6, 0, &[0; 10], 1000);
        let mut packet = seal(&table, offloads, &frame).remove(0);
        let (_, marked) = unseal(&table, PORT, &mut packet, &Outer { ecn: 3, ends: None }).unwrap();
        let ip = Ip::find(marked).unwrap();
        assert!(ip.ecn(marked) == 3 && ip.checksum_is_right(marked));

        let mut not_ip = seal(&table, Offloads::default(), &[9; 60]).remove(0);
        assert!(unseal(&table, PORT, &mut not_ip, &Outer { ecn: 3, ends: None }).is_none());
        assert_eq!(table.tunnels[&TAG].drops.by_cause(), [(Cause::Congestion, 1)].into());
    }
}

#[test]
fn a_frame_over_the_mtu_is_dropped_and_one_tag_comes_free() {
    let table = looped();
    let mut frame = vec![9; 14 + MTU + VLAN_TAG];
    assert!(seal(&table, Offloads::default(), &frame[..14 + MTU + 1]).is_empty());
    put(&mut frame, MACS, &[0x81, 0]);
    assert_eq!(20 + 8 + seal(&table, Offloads::default(), &frame)[0].len(), 1500);
    assert_eq!(table.tunnels[&TAG].drops.by_cause(), [(Cause::Oversize, 1)].into());
}

#[test]
fn a_flood_gets_its_allowance_whatever_its_size_and_stays_in_order() {
    let (allowance, turns, waiting) = (32 << 10, 50, 4);
    for size in [1, 1400, 40_000] {
        let (far, near) = UnixDatagram::pair().unwrap();
        let near = std::os::fd::OwnedFd::from(near).into();
        socket2::SockRef::from(&far).set_send_buffer_size(1 << 20).unwrap();
        let send = |number: usize| assert_eq!(far.send(&vec![number as u8; size]).unwrap(), size);
        (0..waiting).for_each(send);
        let (mut inbox, mut round, mut debt, mut heard) = (Inbox::new(size), Round::default(), Debt::default(), 0);
        for _ in 0..turns {
            round.take_turn(&mut inbox, &near, (allowance, &mut debt), |message, _, _| {
                assert_eq!((message.len(), message[0]), (size, heard as u8));
                send(heard + waiting);
                heard += 1;
            });
        }
        // Small ones empty the socket with each piece, and so end their turn early.
        assert!(heard >= turns / 2 && round.spent < turns * allowance + (64 << 10));
        assert!(size < allowance || round.spent >= turns * allowance);
    }
}

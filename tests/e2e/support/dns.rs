//! A name server on loopback.

use std::net::{Ipv4Addr, UdpSocket};

/// Gives these addresses for every name, until the tests end.
pub fn serve_dns(listen: &str, addresses: &[Ipv4Addr]) {
    const ASKS_FOR_IPV4: [u8; 4] = [0, 1, 0, 1];
    let (socket, addresses) = (UdpSocket::bind(listen).unwrap(), addresses.to_vec());
    std::thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((length, asker)) = socket.recv_from(&mut query) {
            let found = if query[..length].ends_with(&ASKS_FOR_IPV4) { &addresses[..] } else { &[] };
            let flags_and_counts = [0x81, 0x80, 0, 1, 0, found.len() as u8, 0, 0, 0, 0];
            let mut answer = [&query[..2], &flags_and_counts, &query[12..length]].concat();
            for address in found {
                // The name that was asked for, the type A, the class IN, no time to live, and four bytes.
                answer.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4]);
                answer.extend(address.octets());
            }
            socket.send_to(&answer, asker).unwrap();
        }
    });
}

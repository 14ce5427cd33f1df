//! A socket in front of a TPM, for faults that the emulator does not have.

use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use super::Swtpm;
use crate::support::unique;

pub const CREATE_PRIMARY: u32 = 0x131;
pub const ACTIVATE_CREDENTIAL: u32 = 0x147;

/// `intercept` sees each command's code. It may wait, and may answer in the TPM's place.
pub fn start(tpm: &Swtpm, mut intercept: impl FnMut(u32) -> Option<Vec<u8>> + Send + 'static) -> String {
    let (path, target) = (tpm.file(&unique("relay")), tpm.socket.clone());
    let listener = UnixListener::bind(&path).unwrap();
    let mut converse = move |mut client: UnixStream| -> io::Result<()> {
        let mut tpm = UnixStream::connect(&target)?;
        loop {
            let command = read_message(&mut client)?;
            let response = match intercept(u32::from_be_bytes(command[6..10].try_into().unwrap())) {
                Some(response) => response,
                None => tpm.write_all(&command).and_then(|()| read_message(&mut tpm))?,
            };
            // A stream may deliver it in any pieces.
            response.chunks(7).try_for_each(|piece| client.write_all(piece))?;
        }
    };
    std::thread::spawn(move || listener.incoming().flatten().for_each(|client| drop(converse(client))));
    path
}

pub fn error(code: u32) -> Vec<u8> {
    [&[0x80, 1, 0, 0, 0, 10][..], &code.to_be_bytes()].concat()
}

fn read_message(from: &mut UnixStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; 6];
    from.read_exact(&mut message)?;
    message.resize(u32::from_be_bytes(message[2..].try_into().unwrap()) as usize, 0);
    from.read_exact(&mut message[6..])?;
    Ok(message)
}

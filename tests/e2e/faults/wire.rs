//! The connection to the S3 server, which a test can watch, cut, or stop in the middle of an upload.

use std::io;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::support::PATIENCE;

/// An upload that is stopped has sent this much, headers included.
const SENT_BEFORE_STOP: usize = 2048;

#[derive(Clone, Default)]
pub struct Wire(Arc<watch::Sender<State>>);

#[derive(Default)]
pub struct State {
    pub cut: bool,
    pub refused: usize,
    /// The path of every upload so far.
    pub uploads: Vec<String>,
    /// The next upload whose path holds this is stopped, until its sender dies.
    pub trap: Option<&'static str>,
    pub trapped: Option<String>,
}

impl Wire {
    /// Gives the URL that leads to `port`.
    pub async fn lay(port: u16) -> (Self, String) {
        let (wire, listener) = (Self::default(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let (url, shared) = (format!("http://{}", listener.local_addr().unwrap()), wire.clone());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(shared.clone().carry(client, port));
            }
        });
        (wire, url)
    }

    pub fn state(&self) -> watch::Ref<'_, State> {
        self.0.borrow()
    }

    pub fn change(&self, change: impl FnOnce(&mut State)) {
        self.0.send_modify(change);
    }

    pub async fn until<T>(&self, check: impl Fn(&State) -> Option<T>) -> T {
        let mut states = self.0.subscribe();
        let state = tokio::time::timeout(PATIENCE, states.wait_for(|state| check(state).is_some())).await;
        check(&state.expect("nothing more goes to storage").unwrap()).unwrap()
    }

    async fn carry(self, mut client: TcpStream, port: u16) -> io::Result<()> {
        if self.state().cut {
            self.change(|state| state.refused += 1);
            return Ok(());
        }
        let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
        server.set_nodelay(true).and(client.set_nodelay(true))?;
        let ((mut requests, mut to_client), (mut replies, mut to_server)) = (client.split(), server.split());
        let forward = async {
            let (mut buffer, mut allowance) = (vec![0; 1 << 16], usize::MAX);
            while let read @ 1.. = requests.read(&mut buffer).await? {
                if self.springs_trap(&buffer[..read]) {
                    allowance = SENT_BEFORE_STOP;
                }
                to_server.write_all(&buffer[..read.min(allowance)]).await?;
                allowance = allowance.saturating_sub(read);
            }
            Ok(())
        };
        let mut states = self.0.subscribe();
        tokio::select! {
            ended = forward => ended,
            ended = tokio::io::copy(&mut replies, &mut to_client) => ended.map(drop),
            _ = states.wait_for(|state| state.cut) => Ok(()),
        }
    }

    /// Notes the upload that these bytes begin, if they begin one.
    fn springs_trap(&self, bytes: &[u8]) -> bool {
        let Some(path) = bytes.strip_prefix(b"PUT ").and_then(|rest| rest.split(|&byte| byte == b' ').next()) else {
            return false;
        };
        let (path, mut sprung) = (String::from_utf8_lossy(path).into_owned(), false);
        self.change(|state| {
            sprung = state.trap.take_if(|part| path.contains(*part)).is_some();
            if sprung { state.trapped = Some(path) } else { state.uploads.push(path) }
        });
        sprung
    }
}

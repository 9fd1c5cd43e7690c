//! The parent's side of a process that has a model loaded.

use std::collections::HashMap;
use std::time::Duration;

use luthier_spec::chat::{FinishReason, Usage};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until};

use crate::child::{Ask, Child, Failure, Hosting, Message, Order, Task};
use crate::pool::Config;
use crate::pool::seat::Share;

/// How long answers in progress may keep a job from the device.
const EVICTION_GRACE: Duration = Duration::from_secs(10);

type Answered = Result<(FinishReason, Usage), Failure>;

/// Dropping it ends the process.
pub(super) struct Host {
    asks: mpsc::UnboundedSender<(Ask, Listener)>,
    relay: JoinHandle<()>,
}

struct Listener {
    text: watch::Sender<String>,
    end: oneshot::Sender<Answered>,
}

impl Host {
    /// Returns once the model is loaded.
    pub async fn start(hosting: Hosting, mut share: Share, config: &Config) -> Result<Self, Failure> {
        let mut child = Child::spawn(&Task::Chat(Box::new(hosting))).await?;
        let failure = tokio::select! {
            message = child.next::<()>() => match message {
                Message::Ended(Err(failure)) => failure,
                _ => {
                    let (asks, asked) = mpsc::unbounded_channel();
                    return Ok(Self { asks, relay: tokio::spawn(relay(child, asked, share, config.stall_timeout)) });
                }
            },
            () = share.withdrawn() => evicted(),
            () = sleep(config.preparation_timeout()) => child.hung(config.preparation_timeout()),
        };
        child.kill().await?;
        Err(failure)
    }

    /// Whether it still takes questions.
    pub fn is_open(&self) -> bool {
        !self.asks.is_closed()
    }

    /// Appends the answer to `text` as it comes. Dropping the future stops the generation.
    pub async fn ask(&self, ask: Ask, text: &watch::Sender<String>) -> Answered {
        let (end, ended) = oneshot::channel();
        self.asks.send((ask, Listener { text: text.clone(), end })).ok();
        ended.await.unwrap_or_else(|_| Err(Failure::Busy("the model was unloaded".into())))
    }

    /// Returns once the memory is free.
    pub async fn close(self) {
        drop(self.asks);
        self.relay.await.ok();
    }
}

fn evicted() -> Failure {
    Failure::Busy("a training job needs the device".into())
}

/// Carries questions to the process and its words back, until it is no longer wanted or fails.
async fn relay(
    mut child: Child,
    mut asked: mpsc::UnboundedReceiver<(Ask, Listener)>,
    mut share: Share,
    patience: Duration,
) {
    let (mut listeners, mut last_id) = (HashMap::<u64, Listener>::new(), 0);
    // Set once the model is to leave.
    let mut deadline = None;
    let failure = loop {
        if deadline.is_some() && listeners.is_empty() {
            break evicted();
        }
        tokio::select! {
            // If this process was suspended, the last timer is due, but so are the messages that refute it.
            biased;
            () = share.withdrawn(), if deadline.is_none() => {
                asked.close();
                deadline = Some(Instant::now() + EVICTION_GRACE);
            }
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => break evicted(),
            ask = asked.recv(), if deadline.is_none() => {
                let Some((ask, listener)) = ask else { break evicted() };
                last_id += 1;
                listeners.insert(last_id, listener);
                child.order(&Order::Ask(last_id, Box::new(ask))).await;
            }
            message = child.next::<()>() => match message {
                Message::Said(id, more) => match listeners.get(&id) {
                    Some(listener) if listener.end.is_closed() => {
                        listeners.remove(&id);
                        child.order(&Order::Forget(id)).await;
                    }
                    Some(listener) if !more.is_empty() => listener.text.send_modify(|text| text.push_str(&more)),
                    _ => {}
                },
                Message::Answered(id, end) => drop(listeners.remove(&id).map(|listener| listener.end.send(end))),
                Message::Ended(end) => break end.err().unwrap_or_else(evicted),
                _ => {}
            },
            () = sleep(patience), if !listeners.is_empty() => break child.hung(patience),
        }
    };
    asked.close();
    for listener in listeners.into_values() {
        listener.end.send(Err(Failure::Crashed(failure.to_string()))).ok();
    }
    child.kill().await.ok();
}

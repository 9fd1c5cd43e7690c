//! A loaded model that writes several answers at once, by giving each a short turn.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use luthier_data::Chat;
use luthier_engine::generate::{Adapter, Answer, Completion, Generator, Sampling};
use luthier_spec::chat::Usage;
use serde_json::json;

use super::process::send;
use super::{Ask, Failure, Hosting, Message, Order};

/// Long beside a change of adapter, and short enough that every stream seems to move.
const TURN: Duration = Duration::from_millis(100);

struct Loaded {
    folder: PathBuf,
    adapter: Adapter,
}

struct Speaker {
    id: u64,
    adapter: Option<Rc<Loaded>>,
    answer: Answer,
}

struct Host<'a> {
    hosting: &'a Hosting,
    generator: Generator,
    chat: Chat,
    /// The one that is on the device.
    adapter: Option<Rc<Loaded>>,
}

pub(super) fn host(hosting: &Hosting, orders: &Receiver<Order>) -> Result<(), Failure> {
    let chat = Chat::open(&hosting.setup.model_dir, &hosting.data, hosting.date)?;
    let mut host = Host { hosting, generator: Generator::load(hosting.device, &hosting.setup)?, chat, adapter: None };
    send::<()>(&Message::Alive);
    let mut speakers: VecDeque<Speaker> = VecDeque::new();
    loop {
        let order = if speakers.is_empty() { orders.recv().ok() } else { orders.try_recv().ok() };
        match order {
            Some(Order::Ask(id, ask)) => match host.begin(id, *ask) {
                Ok(speaker) => speakers.push_front(speaker),
                Err(failure) => send::<()>(&Message::Answered(id, Err(failure))),
            },
            Some(Order::Forget(id)) => {
                let place = speakers.iter().position(|speaker| speaker.id == id);
                if let Some(speaker) = place.and_then(|place| speakers.remove(place)) {
                    host.generator.discard(speaker.answer)?;
                }
            }
            Some(Order::Stop) | None => {
                let Some(mut speaker) = speakers.pop_front() else { return Ok(()) };
                // A failure here may have left the device in any state, so it ends the process.
                match host.turn(&mut speaker)? {
                    Some(completion) => {
                        let end = (completion.finish_reason, usage(&completion));
                        send::<()>(&Message::Answered(speaker.id, Ok(end)));
                    }
                    None => speakers.push_back(speaker),
                }
            }
        }
    }
}

impl Host<'_> {
    fn begin(&mut self, id: u64, Ask { adapter, request }: Ask) -> Result<Speaker, Failure> {
        let sampling = Sampling::requested(&request, rand::random());
        let adapter = adapter.map(|folder| self.read(folder)).transpose()?;
        let tools = request.tools.map(|tools| json!(tools));
        let answer = self.generator.begin(&self.chat, &json!(request.messages), tools.as_ref(), &sampling)?;
        Ok(Speaker { id, adapter, answer })
    }

    fn read(&self, folder: PathBuf) -> Result<Rc<Loaded>, Failure> {
        match &self.adapter {
            Some(set) if set.folder == folder => Ok(set.clone()),
            _ => Ok(Rc::new(Loaded { adapter: Adapter::read(&folder, &self.hosting.setup.model_dir)?, folder })),
        }
    }

    fn turn(&mut self, Speaker { id, adapter, answer }: &mut Speaker) -> Result<Option<Completion>, Failure> {
        if adapter.as_ref().map(|own| &own.folder) != self.adapter.as_ref().map(|set| &set.folder) {
            self.generator.set_adapter(adapter.as_ref().map(|own| &own.adapter))?;
            self.adapter = adapter.clone();
        }
        let since = Instant::now();
        loop {
            let mut said = String::new();
            let completion = self.generator.advance(answer, &self.chat, &mut |text| {
                said.push_str(text);
                true
            })?;
            send::<()>(&Message::Said(*id, said));
            if completion.is_some() || since.elapsed() >= TURN {
                return Ok(completion);
            }
        }
    }
}

fn usage(completion: &Completion) -> Usage {
    let (prompt_tokens, completion_tokens) = (completion.prompt_tokens as u64, completion.completion_tokens as u64);
    Usage { prompt_tokens, completion_tokens, total_tokens: prompt_tokens + completion_tokens }
}

use std::io::{self, IsTerminal};

use anyhow::{Context, ensure};
use chrono::Utc;
use clap::builder::FalseyValueParser;
use futures::TryStreamExt;
use luthier_client::Client;
use luthier_data::Chat;
use luthier_engine::export::tokenizer_dir;
use luthier_engine::generate::{Adapter, Completion, Generator, Sampling, Setup};
use luthier_spec::chat::{ChatRequest, FinishReason};
use luthier_spec::{DataSpec, Precision, Quantization, printable};
use luthier_worker::devices::DeviceChoice;
use serde_json::{Value, json};

use crate::progress;
use crate::source::{Found, Local, Source};
use crate::terminal::{Format, print_bytes};
use crate::train::one_device;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// What to ask [default: standard input, or on a terminal a conversation]
    prompt: Option<String>,
    /// A system message
    #[arg(long, env = "LUTHIER_SYSTEM", value_name = "TEXT")]
    system: Option<String>,
    /// Ask the base model, without the adapter
    #[arg(long, env = "LUTHIER_BASE", value_parser = FalseyValueParser::new())]
    base: bool,
    /// The longest answer
    #[arg(long, env = "LUTHIER_MAX_TOKENS", value_name = "N", default_value_t = 512)]
    max_tokens: u32,
    /// From 0, which always takes the likeliest token, to 2
    #[arg(long, env = "LUTHIER_TEMPERATURE", value_name = "T", default_value_t = 0.0)]
    temperature: f64,
    /// Draw only from the likeliest tokens that together have this probability
    #[arg(long, env = "LUTHIER_TOP_P", value_name = "P", default_value_t = 1.0)]
    top_p: f64,
    /// Makes an answer with a temperature repeatable [default: from the clock]
    #[arg(long, env = "LUTHIER_SEED", value_name = "N")]
    seed: Option<i64>,
    /// End the answer before this text. May be repeated
    #[arg(long, env = "LUTHIER_STOP", value_name = "TEXT")]
    stop: Vec<String>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    here: Here,
}

#[derive(clap::Args)]
#[command(next_help_heading = "For a folder")]
struct Here {
    /// Continue the prompt as it is, with no chat template: for an adapter trained on raw text
    #[arg(long, env = "LUTHIER_RAW", conflicts_with = "system", value_parser = FalseyValueParser::new())]
    raw: bool,
    /// auto, cpu or cuda:N
    #[arg(long, env = "LUTHIER_DEVICE", default_value = "auto")]
    device: DeviceChoice,
    /// auto, f32, bf16 or f16
    #[arg(long, env = "LUTHIER_PRECISION", default_value = "auto", value_parser = crate::spelled::<Precision>)]
    precision: Precision,
    /// none, int8 or nf4
    #[arg(long, env = "LUTHIER_QUANTIZATION", default_value = "none", value_parser = crate::spelled::<Quantization>)]
    quantization: Quantization,
    /// The most tokens of a conversation, if the model takes as many
    #[arg(long, env = "LUTHIER_CONTEXT", value_name = "N", default_value = "4096")]
    context: std::num::NonZeroUsize,
}

enum Model {
    Here { generator: Box<Generator>, chat: Box<Chat>, raw: bool },
    Served { client: Client, name: String },
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let converses = args.prompt.is_none() && io::stdin().is_terminal();
    let mut messages: Vec<Value> = args.system.iter().map(|text| message("system", text)).collect();
    // Refuses a bad flag before the model is loaded.
    args.request(&[message("user", "")])?;
    let mut model = match args.source.find().await? {
        Found::Local(local) => load(local, &args).await?,
        Found::Remote(client, checkpoint) => {
            let Here { raw, precision, quantization, .. } = args.here;
            ensure!(
                !raw && precision == Precision::Auto && quantization == Quantization::None,
                "--raw, --precision and --quantization are for a folder. Write one with `luthier export --format adapter`."
            );
            let name = if args.base { format!("{}:base", checkpoint.fine_tuning_job_id) } else { checkpoint.id };
            Model::Served { client, name }
        }
    };
    if !converses {
        let piped = || io::read_to_string(io::stdin()).map(|text| text.strip_suffix('\n').unwrap_or(&text).to_owned());
        let prompt = args.prompt.clone().map_or_else(piped, Ok).context("Standard input cannot be read")?;
        ensure!(!prompt.is_empty(), "The prompt is empty. Give it as an argument, or on standard input.");
        messages.push(message("user", &prompt));
        return answer(&mut model, &messages, &args).await.map(drop);
    }
    eprintln!("Type a message and press Enter. Ctrl-D ends the conversation.");
    loop {
        eprint!("> ");
        let Some(line) = io::stdin().lines().next().transpose()? else { break };
        if !line.trim().is_empty() {
            messages.push(message("user", &line));
            let text = answer(&mut model, &messages, &args).await?;
            messages.push(message("assistant", &text));
        }
    }
    eprintln!();
    Ok(())
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

impl Args {
    /// A folder's answers follow the API's rules too.
    fn request(&self, messages: &[Value]) -> anyhow::Result<ChatRequest> {
        let Self { max_tokens, temperature, top_p, stop, .. } = self;
        ensure!(temperature.is_finite() && top_p.is_finite(), "--temperature and --top-p take finite numbers.");
        let seed = self.seed.unwrap_or_else(|| Utc::now().timestamp_micros());
        let body = json!({
            "model": "", "messages": messages, "max_tokens": max_tokens, "temperature": temperature, "top_p": top_p,
            "seed": seed, "stop": stop,
        });
        Ok(ChatRequest::parse(serde_json::from_value(body)?)?)
    }
}

async fn load(local: Local, Args { here, base, .. }: &Args) -> anyhow::Result<Model> {
    let adapter = (!base).then(|| Adapter::read(&local.adapter_dir, &local.model_dir)).transpose()?;
    let chat =
        Chat::open(tokenizer_dir(&local.adapter_dir, &local.model_dir), &DataSpec::default(), Utc::now().date_naive())?;
    let (device, ()) = tokio::try_join!(one_device(here.device), local.fetch_weights())?;
    let _spinner = progress::spinner("Loading the model");
    let setup = Setup {
        model_dir: local.model_dir,
        lora: adapter.as_ref().map(|adapter| adapter.lora.clone()),
        precision: here.precision,
        quantization: here.quantization,
        context: here.context.get(),
    };
    let mut generator = Generator::load(device, &setup)?;
    generator.set_adapter(adapter.as_ref())?;
    Ok(Model::Here { generator: generator.into(), chat: chat.into(), raw: here.raw })
}

/// Prints the answer as it is written, or as one JSON object at its end.
async fn answer(model: &mut Model, messages: &[Value], args: &Args) -> anyhow::Result<String> {
    let request = args.request(messages)?;
    let show = |piece: &str| if args.format.json { Ok(()) } else { print_bytes(printable(piece).as_bytes()) };
    let Completion { text, finish_reason, prompt_tokens, completion_tokens } = match model {
        Model::Here { generator, chat, raw } => complete_here(generator, chat, *raw, &request, show)?,
        Model::Served { client, name } => {
            complete_served(client, ChatRequest { model: name.clone(), ..request }, show).await?
        }
    };
    let whole = json!({
        "answer": text, "finish_reason": finish_reason, "prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens,
    });
    args.format.print(&whole, "")?;
    if finish_reason == FinishReason::Length && !args.format.json {
        eprintln!("The answer was cut off after {completion_tokens} tokens, by --max-tokens or the context.");
    }
    Ok(text)
}

fn complete_here(
    generator: &mut Generator,
    chat: &Chat,
    raw: bool,
    request: &ChatRequest,
    show: impl Fn(&str) -> anyhow::Result<()>,
) -> anyhow::Result<Completion> {
    let sampling = Sampling::requested(request, 0);
    let last = request.messages.last().and_then(|message| message["content"].as_str()).unwrap_or_default();
    let prompt = if raw { chat.text_prompt(last) } else { chat.prompt(&json!(request.messages), None) }?;
    let (mut answer, mut shown) = (generator.begin_after(chat, prompt, &sampling)?, Ok(()));
    loop {
        let advanced = generator.advance(&mut answer, chat, &mut |piece| {
            shown = show(piece);
            shown.is_ok()
        });
        if let Some(completion) = advanced? {
            return shown.map(|()| completion);
        }
    }
}

async fn complete_served(
    client: &Client,
    request: ChatRequest,
    show: impl Fn(&str) -> anyhow::Result<()>,
) -> anyhow::Result<Completion> {
    let mut spinner = Some(progress::spinner("Waiting for the model"));
    let mut chunks = client.chat_stream(&request).await?;
    let mut whole =
        Completion { text: String::new(), finish_reason: FinishReason::Stop, prompt_tokens: 0, completion_tokens: 0 };
    while let Some(chunk) = chunks.try_next().await? {
        for choice in chunk.choices {
            let piece = choice.delta.content.unwrap_or_default();
            spinner.take_if(|_| !piece.is_empty());
            show(&piece)?;
            whole.text += &piece;
            whole.finish_reason = choice.finish_reason.unwrap_or(whole.finish_reason);
        }
        if let Some(usage) = chunk.usage {
            (whole.prompt_tokens, whole.completion_tokens) =
                (usage.prompt_tokens as usize, usage.completion_tokens as usize);
        }
    }
    Ok(whole)
}

//! The OpenAI completions API and a playground, on one engine.

mod choice;
mod completions;
mod error;
mod guard;
mod parameters;
mod playground;
mod worker;

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use futures::FutureExt;
use serde_json::{Value, json};

use crate::{Error, Limits, Model, ModelInfo, Result};
use error::ApiError;
use worker::Queue;

const LARGEST_BODY: usize = 4 << 20;

/// How long a shutdown waits for clients that have stopped reading.
const GRACE: Duration = Duration::from_secs(120);

/// Where to listen, and for whom.
#[derive(Clone)]
#[cfg_attr(feature = "cli", derive(clap::Args), command(about = None, long_about = None))]
pub struct ServerOptions {
    /// The address to listen on; any but loopback needs --api-key or --no-api-key
    #[cfg_attr(feature = "cli", arg(long, default_value_t = ServerOptions::default().host))]
    pub host: String,
    /// The port to listen on; 0 picks a free one
    #[cfg_attr(feature = "cli", arg(long, default_value_t = ServerOptions::default().port))]
    pub port: u16,
    /// The key that clients must send as a bearer token
    #[cfg_attr(
        feature = "cli",
        arg(long, env = "NEXT_TOKEN_API_KEY", hide_env_values = true, value_name = "KEY")
    )]
    pub api_key: Option<String>,
    /// Let anyone who can reach the address use the server
    #[cfg_attr(feature = "cli", arg(long, conflicts_with = "api_key"))]
    pub no_api_key: bool,
    /// A name that clients without a key may call the server by, besides localhost (repeatable)
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAME"))]
    pub allow_host: Vec<String>,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".into(),
            port: 8080,
            api_key: None,
            no_api_key: false,
            allow_host: Vec::new(),
        }
    }
}

/// A server that has its port, and is waiting for a model.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    options: ServerOptions,
}

/// What every request's handler can reach.
struct App {
    info: Arc<ModelInfo>,
    options: ServerOptions,
    queue: Queue,
    started: u64,
}

impl Server {
    /// Checks the options and takes the port.
    pub fn bind(options: ServerOptions) -> Result<Self> {
        use std::net::ToSocketAddrs;
        if options.api_key.as_deref().is_some_and(|key| key.trim().is_empty()) {
            return Err(Error::setting("api_key", "cannot be empty"));
        }
        let name = format!("{}:{}", options.host, options.port);
        let failed = Error::io(Path::new(&name));
        let addresses: Vec<_> =
            (options.host.as_str(), options.port).to_socket_addrs().map_err(&failed)?.collect();
        let is_open = options.api_key.is_none() && !options.no_api_key;
        if is_open && !addresses.iter().map(SocketAddr::ip).all(|address: IpAddr| address.is_loopback()) {
            let problem = "lets other machines in; add --api-key KEY, or --no-api-key to serve anyone";
            return Err(Error::setting("host", format!("{} {problem}", options.host)));
        }
        let listener = TcpListener::bind(addresses.as_slice()).map_err(&failed)?;
        listener.set_nonblocking(true).map_err(&failed)?;
        Ok(Self { address: listener.local_addr().map_err(&failed)?, listener, options })
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until SIGTERM, then lets the running requests finish.
    pub fn serve(self, model: &mut Model, limits: Limits) -> Result<()> {
        let (queue, submissions) = Queue::new();
        let app = Arc::new(App { info: model.info().clone(), options: self.options, queue, started: now() });
        let outcome = std::thread::scope(|scope| {
            let (alive, engine_ended) = tokio::sync::oneshot::channel::<()>();
            scope.spawn(move || {
                let _until_it_ends = alive;
                worker::run(model, limits, &submissions);
            });
            // The engine has the cores. One thread moves bytes, and two tokenize.
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(2).build()?;
            runtime.block_on(async {
                let listener = tokio::net::TcpListener::from_std(self.listener)?.tap_io(|stream| drop(stream.set_nodelay(true)));
                let stop = terminated()?.shared();
                tokio::select! {
                    biased;
                    served = axum::serve(listener, router(app)).with_graceful_shutdown(stop.clone()) => served,
                    () = stop.then(|()| tokio::time::sleep(GRACE)) => Ok(()),
                    _ = engine_ended => Err(std::io::Error::other("the engine stopped")),
                }
            })
        });
        outcome.map_err(Error::io(Path::new(&self.address.to_string())))
    }
}

fn router(app: Arc<App>) -> Router {
    Router::new()
        .route("/v1/completions", post(completions::create))
        .route(
            "/v1/models",
            get(|State(app): State<Arc<App>>| async move {
                Json(json!({"object": "list", "data": [model(&app)]}))
            }),
        )
        .route("/v1/models/{*name}", get(|State(app): State<Arc<App>>| async move { Json(model(&app)) }))
        .route("/explain", post(playground::explain))
        .route_layer(axum::middleware::from_fn_with_state(app.clone(), guard::require_key))
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .merge(playground::files())
        .fallback(async || {
            ApiError::new(StatusCode::NOT_FOUND, "no such path; GPT-2 is served at POST /v1/completions")
        })
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this path takes another method")
        })
        .layer(axum::middleware::from_fn_with_state(app.clone(), guard::refuse_other_sites))
        .layer(DefaultBodyLimit::max(LARGEST_BODY))
        .with_state(app)
}

fn model(app: &App) -> Value {
    let ModelInfo { name, revision, precision, .. } = &*app.info;
    json!({"id": name, "object": "model", "created": app.started, "owned_by": "next-token", "revision": revision, "precision": *precision as u32})
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

fn terminated() -> std::io::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let mut signal = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut signal = tokio::signal::windows::ctrl_break()?;
    Ok(async move { signal.recv().await.unwrap_or_default() })
}

//! The thread that owns the engine, and the bounded queue in front of it.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};

use axum::http::StatusCode;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::ApiError;
use crate::{Engine, Error, Event, Limits, Model, Request};

/// The most samples that may be waiting, running or unread at once.
const PLACES: usize = 1024;

pub struct Submission {
    samples: Vec<(Arc<Request>, u64)>,
    /// Unbounded, so that the engine never waits for a reader. The token limit bounds it.
    events: UnboundedSender<(usize, Event)>,
}

pub struct Queue {
    submissions: mpsc::Sender<Submission>,
    places: Arc<Semaphore>,
}

/// One client's events, each with its sample's place in the submission. Dropping it cancels them.
pub struct Events {
    pub receiver: UnboundedReceiver<(usize, Event)>,
    _places: OwnedSemaphorePermit,
}

impl Queue {
    pub fn new() -> (Self, mpsc::Receiver<Submission>) {
        let (submissions, receiver) = mpsc::channel();
        (Self { submissions, places: Arc::new(Semaphore::new(PLACES)) }, receiver)
    }

    /// Takes `count` places, and fills them with the samples and seeds that `prepare` makes off
    /// this thread.
    pub async fn submit(
        &self,
        count: usize,
        prepare: impl FnOnce() -> crate::Result<Vec<(Arc<Request>, u64)>> + Send + 'static,
    ) -> Result<(Vec<(Arc<Request>, u64)>, Events), ApiError> {
        let full = |_| {
            ApiError::new(
                StatusCode::TOO_MANY_REQUESTS,
                format!("the queue of {PLACES} samples is full; try again shortly"),
            )
        };
        let places = self.places.clone().try_acquire_many_owned(count as u32).map_err(full)?;
        // The places go along, so that work for a client that has left still counts.
        let (samples, places) =
            tokio::task::spawn_blocking(|| (prepare(), places)).await.map_err(|_| broken())?;
        let (samples, (events, receiver)) = (samples?, unbounded_channel());
        self.submissions.send(Submission { samples: samples.clone(), events }).map_err(|_| broken())?;
        Ok((samples, Events { receiver, _places: places }))
    }
}

pub fn broken() -> ApiError {
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the engine failed")
}

/// Steps the engine for as long as there is a queue, and sleeps while it has nothing to do.
pub fn run(model: &mut Model, limits: Limits, submissions: &mpsc::Receiver<Submission>) {
    let mut engine = Engine::new(model, limits);
    let mut clients = HashMap::new();
    loop {
        let awaited = match clients.is_empty().then(|| submissions.recv()) {
            Some(Err(_)) => return,
            awaited => awaited.and_then(Result::ok),
        };
        for Submission { samples, events } in awaited.into_iter().chain(submissions.try_iter()) {
            for (place, (request, seed)) in samples.into_iter().enumerate() {
                clients.insert(engine.submit(request, seed), (place, events.clone()));
            }
        }
        clients.extract_if(|_, (_, events)| events.is_closed()).for_each(|(ticket, _)| engine.cancel(ticket));
        let happened = engine.step().unwrap_or_else(|error| {
            clients.keys().for_each(|&ticket| engine.cancel(ticket));
            clients
                .keys()
                .map(|&ticket| (ticket, Event::Done(Err(Error::Device(error.to_string())))))
                .collect()
        });
        for (ticket, event) in happened {
            let is_last = matches!(event, Event::Done(_));
            let (place, events) = &clients[&ticket];
            events.send((*place, event)).ok();
            if is_last {
                clients.remove(&ticket);
            }
        }
    }
}

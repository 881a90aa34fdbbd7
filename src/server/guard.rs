//! Who may use the server.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;

use super::{ApiError, App, ServerOptions};

pub async fn require_key(
    State(app): State<Arc<App>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let sent =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let sent = sent.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, key)| key);
    match &app.options.api_key {
        Some(key) if !bool::from(key.as_bytes().ct_eq(sent.as_bytes())) => Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            "send the server's API key as `Authorization: Bearer KEY`",
        )),
        _ => Ok(next.run(request).await),
    }
}

/// A web page can reach a local server directly, which its Origin gives away, or by pointing its
/// own name at our address, which its Host does.
pub async fn refuse_other_sites(
    State(app): State<Arc<App>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    match refusal(request.headers(), &app.options) {
        Some(reason) => Err(ApiError::new(StatusCode::FORBIDDEN, reason)),
        None => Ok(next.run(request).await),
    }
}

fn refusal(headers: &HeaderMap, options: &ServerOptions) -> Option<&'static str> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let host = text(header::HOST).unwrap_or_default();
    if text(header::ORIGIN)
        .is_some_and(|origin| origin.split_once("://").is_none_or(|(_, site)| site != host))
    {
        return Some("pages from another origin may not use this server");
    }
    let mut names = options.allow_host.iter().map(String::as_str).chain(["localhost", &options.host]);
    let is_ours = host.parse::<Authority>().is_ok_and(|host| {
        host.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || names.any(|name| name.eq_ignore_ascii_case(host.host()))
    });
    (options.api_key.is_none() && !is_ours).then_some(
        "this server does not go by that host name; use its address, or start it with --allow-host",
    )
}

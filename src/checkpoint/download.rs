//! Fetches one file from the hub, trusting nothing that comes back.
//!
//! hf-hub makes the transfer and links the file into its snapshot. It neither times out, resumes
//! nor checks a body, so the bytes pass through here on their way into the cache.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use reqwest::StatusCode;
use sha2::Digest;

use super::Source;
use crate::{Error, Result};

/// How many tries in a row may fail without bringing a byte.
const ATTEMPTS: u32 = 4;

/// How far a download has come.
#[derive(Clone, Copy, Debug)]
pub struct DownloadProgress<'a> {
    /// The file's name.
    pub file: &'a str,
    /// The bytes that have arrived.
    pub done: u64,
    /// The file's size.
    pub total: u64,
}

/// A function that is told of a download's progress.
pub type ProgressCallback = Arc<dyn Fn(DownloadProgress<'_>) + Send + Sync>;

/// Why one try failed.
enum Fault {
    Status(StatusCode),
    Transfer(String),
    Disk(Error),
}

/// What the hub says of a file before sending it.
struct Announcement {
    commit: String,
    /// The SHA-256 of a large file, or the Git hash of a small one.
    hash: String,
    size: u64,
}

pub struct Downloader<'a> {
    id: &'a str,
    source: &'a Source,
    folder: PathBuf,
    client: HFClient,
    /// Follows redirects only within the hub: the answer that points away holds the file's hash.
    announcer: reqwest::Client,
    token: Option<String>,
    timeout: Duration,
    /// The most bytes of the current file that have been on disk.
    furthest: u64,
}

impl<'a> Downloader<'a> {
    pub fn new(id: &'a str, folder: PathBuf, source: &'a Source) -> Result<Self> {
        let fail = |cause: HFError| Error::Hub { model: id.into(), problem: cause.to_string() };
        let within_the_hub = reqwest::redirect::Policy::custom(|hop| match hop.previous() {
            earlier @ [first, ..] if earlier.len() < 10 && first.origin() == hop.url().origin() => {
                hop.follow()
            }
            _ => hop.stop(),
        });
        let announcer = reqwest::Client::builder().redirect(within_the_hub).build();
        let variable = |name| std::env::var(name).ok().filter(|value: &String| !value.is_empty());
        let token_file = variable("HF_TOKEN_PATH").map_or(hf_hub::hf_home().join("token"), PathBuf::from);
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        Ok(Self {
            id,
            source,
            folder,
            client: HFClient::builder().retry_max_attempts(0).build().map_err(fail)?,
            announcer: announcer.map_err(|cause| fail(cause.into()))?,
            token: variable("HF_TOKEN").or_else(|| fs::read_to_string(token_file).ok()),
            timeout: Duration::from_secs(seconds.unwrap_or(20)),
            furthest: 0,
        })
    }

    /// Puts `file` in the snapshot, or returns `false` if the hub does not have it.
    pub fn fetch(&mut self, file: &str) -> Result<bool> {
        // On a thread of its own, so that the caller may be inside another runtime.
        std::thread::scope(|scope| {
            let fetching = scope.spawn(|| {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
                runtime.map_err(Error::io(Path::new(file)))?.block_on(self.fetch_with_retries(file))
            });
            fetching.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    async fn fetch_with_retries(&mut self, file: &str) -> Result<bool> {
        self.furthest = 0;
        let mut failures = 0;
        loop {
            let before = self.furthest;
            let (problem, may_pass) = match self.fetch_once(file).await {
                Ok(()) => return Ok(true),
                Err(Fault::Status(StatusCode::NOT_FOUND)) => return Ok(false),
                Err(Fault::Disk(error)) => return Err(error),
                Err(Fault::Status(status)) => explain(status),
                Err(Fault::Transfer(cause)) => {
                    (format!("{file}: {cause}; check the network and run again"), true)
                }
            };
            failures = if self.furthest > before { 1 } else { failures + 1 };
            if !may_pass || failures == ATTEMPTS {
                return Err(Error::Hub { model: self.id.into(), problem });
            }
            tokio::time::sleep(Duration::from_millis(125 << failures)).await;
        }
    }

    async fn fetch_once(&mut self, file: &str) -> Result<(), Fault> {
        let announced = self.announce(file).await?;
        let blob = self.folder.join("blobs").join(&announced.hash);
        let _turn = self.lock(&announced.hash)?;
        let is_whole = |path: &Path| matches_hash(path, &announced).map_err(disk(path));
        if !(blob.exists() && is_whole(&blob)?) {
            let partial = blob.with_extension("incomplete");
            self.transfer(file, &announced, &partial).await?;
            if !is_whole(&partial)? {
                fs::remove_file(&partial).map_err(disk(&partial))?;
                return Err(Fault::Transfer("what arrived does not match its checksum".into()));
            }
            fs::rename(&partial, &blob).map_err(disk(&blob))?;
        }
        // Finding the blob in place, hf-hub only links it and records the revision.
        let repository = self.repository();
        self.in_time(repository.download_file().filename(file).revision(&self.source.revision).send())
            .await?;
        Ok(())
    }

    async fn announce(&self, file: &str) -> Result<Announcement, Fault> {
        let revision = self.source.revision.replace('/', "%2F");
        let url = format!("{}/{}/resolve/{revision}/{file}", self.client.endpoint(), self.id);
        let mut request = self.announcer.head(url).header("accept-encoding", "identity");
        if let Some(token) = &self.token {
            request = request.bearer_auth(token.trim());
        }
        let response = self.in_time(request.send()).await?;
        if response.status().as_u16() >= 400 {
            return Err(Fault::Status(response.status()));
        }
        let header =
            |names: &[&str]| names.iter().find_map(|&name| response.headers().get(name)?.to_str().ok());
        // These two become file names, so they must be hashes and nothing else.
        let hash = |names: &[&str]| {
            let hash = header(names)?.trim_start_matches("W/").trim_matches('"');
            matches!(hex::decode(hash).ok()?.len(), 20 | 32).then(|| hash.to_owned())
        };
        let size = header(&["x-linked-size", "content-length"]).and_then(|size| size.parse().ok());
        match (hash(&["x-repo-commit"]), hash(&["x-linked-etag", "etag"]), size) {
            (Some(commit), Some(hash), Some(size)) => Ok(Announcement { commit, hash, size }),
            _ => Err(Fault::Transfer(format!("{} did not answer as the hub does", self.client.endpoint()))),
        }
    }

    /// Appends the missing part of the file to `partial`.
    async fn transfer(&mut self, file: &str, announced: &Announcement, partial: &Path) -> Result<(), Fault> {
        let total = announced.size;
        let mut output = File::options().create(true).append(true).open(partial).map_err(disk(partial))?;
        let mut done = output.seek(std::io::SeekFrom::End(0)).map_err(disk(partial))?;
        if done >= total {
            return Ok(());
        }
        let repository = self.repository();
        let request = repository.download_file_stream().filename(file).revision(&announced.commit);
        let (length, mut body) =
            self.in_time(request.maybe_range((done > 0).then_some(done..total)).send()).await?;
        if length == Some(total) {
            // A server that ignores the range sends the whole file.
            output.set_len(0).map_err(disk(partial))?;
            done = 0;
        }
        while done < total {
            let Some(bytes) = self.in_time(async { body.next().await.transpose() }).await? else { break };
            output.write_all(&bytes).map_err(disk(partial))?;
            done += bytes.len() as u64;
            self.furthest = self.furthest.max(done);
            if let Some(report) = &self.source.on_progress {
                report(DownloadProgress { file, done, total });
            }
        }
        Ok(())
    }

    /// Waits for the lock that Python and other runs take on the same file.
    fn lock(&self, hash: &str) -> Result<File, Fault> {
        let locks = self.folder.with_file_name(".locks").join(self.folder.file_name().unwrap_or_default());
        for folder in [&locks, &self.folder.join("blobs")] {
            fs::create_dir_all(folder).map_err(disk(folder))?;
        }
        let path = locks.join(format!("{hash}.lock"));
        File::create(&path).and_then(|file| file.lock().map(|()| file)).map_err(disk(&path))
    }

    fn repository(&self) -> HFRepository<RepoTypeModel> {
        let (owner, name) = hf_hub::split_id(self.id);
        self.client.model(owner, name)
    }

    async fn in_time<T>(
        &self,
        step: impl Future<Output = Result<T, impl Into<HFError>>>,
    ) -> Result<T, Fault> {
        let silence = |_| Fault::Transfer(format!("the hub was silent for {:?}", self.timeout));
        tokio::time::timeout(self.timeout, step).await.map_err(silence)?.map_err(|cause| match cause.into() {
            HFError::Http { context }
            | HFError::AuthRequired { context }
            | HFError::Forbidden { context }
            | HFError::RateLimited { context, .. } => Fault::Status(context.status),
            HFError::Io(cause) => disk(&self.folder)(cause),
            HFError::Request { source, .. } if source.is_connect() => {
                Fault::Transfer(format!("cannot reach {}", self.client.endpoint()))
            }
            HFError::Request { .. } => Fault::Transfer("the connection broke".into()),
            other => Fault::Transfer(other.to_string()),
        })
    }
}

fn disk(path: &Path) -> impl Fn(std::io::Error) -> Fault {
    |cause| Fault::Disk(Error::io(path)(cause))
}

/// What a status means to the user, and whether another try may help.
fn explain(status: StatusCode) -> (String, bool) {
    let (meaning, may_pass) = match status.as_u16() {
        401 => ("it does not exist or is private; check the name, or set HF_TOKEN", false),
        403 => ("access is refused; accept the model's terms on the hub and set HF_TOKEN", false),
        429 => ("there were too many requests; wait a few minutes, or set HF_TOKEN", true),
        500.. => ("the hub is having trouble; try again later", true),
        _ => ("the hub refused the request", false),
    };
    (format!("{meaning} ({status})"), may_pass)
}

fn matches_hash(path: &Path, announced: &Announcement) -> std::io::Result<bool> {
    fn digest(mut hasher: impl Digest, path: &Path) -> std::io::Result<String> {
        let (mut file, mut buffer) = (File::open(path)?, vec![0; 1 << 16]);
        while let count @ 1.. = std::io::Read::read(&mut file, &mut buffer)? {
            hasher.update(&buffer[..count]);
        }
        Ok(hex::encode(hasher.finalize()))
    }
    let hash = match announced.hash.len() {
        64 => digest(sha2::Sha256::new(), path)?,
        _ => digest(sha1::Sha1::new_with_prefix(format!("blob {}\0", announced.size)), path)?,
    };
    Ok(hash == announced.hash)
}

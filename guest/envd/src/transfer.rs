//! `/files`: contents in and out, in constant memory.

use std::io::{self, SeekFrom};
use std::os::unix::fs::fchown;
use std::path::Path;

use async_compression::tokio::bufread::GzipDecoder;
use futures_util::TryStreamExt;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use multer::Multipart;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::fs::File;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncReadExt, AsyncSeekExt, BufReader, copy_buf};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::body::{self, Request, Response};
use crate::entry::{FileMetadata, replace_metadata};
use crate::error::{Result, cannot, invalid};
use crate::user::User;

const PIECE: usize = 256 << 10;
const OCTETS: &str = "application/octet-stream";

#[derive(Deserialize)]
struct Query {
    path: Option<String>,
    username: Option<String>,
}

/// What all the files of one request get.
struct Upload {
    user: User,
    metadata: FileMetadata,
}

fn query(request: &Request) -> Result<Query> {
    serde_urlencoded::from_str(request.uri().query().unwrap_or_default()).map_err(invalid)
}

pub async fn download(request: Request) -> Result<Response> {
    let Query { path, username } = query(&request)?;
    let path = &User::named(username.as_deref())?.resolve(&path.unwrap_or_default());
    let file = coppice_archive::open_regular(path).map_err(cannot("read", path))?;
    let len = file.metadata()?.len();
    let mut file = File::from_std(file);
    // The kernel's own files misstate their size, and are all short.
    if len <= PIECE as u64 {
        let mut contents = Vec::new();
        file.read_to_end(&mut contents).await.map_err(cannot("read", path))?;
        return Ok(body::whole(OCTETS, contents));
    }
    let mut response = body::streamed(OCTETS, ReaderStream::with_capacity(file.take(len), PIECE));
    response.headers_mut().insert(CONTENT_LENGTH, len.into());
    Ok(response)
}

pub async fn upload(request: Request) -> Result<Response> {
    let Query { path, username } = query(&request)?;
    let (head, body) = request.into_parts();
    let upload =
        Upload { user: User::named(username.as_deref())?, metadata: metadata(&head.headers)? };
    let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
    let contents: Box<dyn AsyncRead + Send + Unpin> = match header(CONTENT_ENCODING) {
        None | Some("identity") => Box::new(body::reader(body)),
        Some("gzip") => {
            let mut decoder = GzipDecoder::new(body::reader(body));
            decoder.multiple_members(true);
            Box::new(decoder)
        }
        Some(other) => return Err(invalid(format_args!("the encoding {other:?} is not gzip"))),
    };
    let no_path = || invalid("the upload has no path");
    let Ok(boundary) = multer::parse_boundary(header(CONTENT_TYPE).unwrap_or_default()) else {
        let contents = BufReader::with_capacity(PIECE, contents);
        return Ok(body::json(&json!([upload
            .write(&path.ok_or_else(no_path)?, contents)
            .await?])));
    };
    let mut parts = Multipart::new(ReaderStream::with_capacity(contents, PIECE), boundary);
    let mut written = Vec::new();
    while let Some(part) = parts.next_field().await.map_err(invalid)? {
        if part.name() == Some("file") {
            let path = path.as_deref().or(part.file_name()).ok_or_else(no_path)?.to_owned();
            written.push(
                upload.write(&path, StreamReader::new(part.map_err(io::Error::other))).await?,
            );
        }
    }
    Ok(body::json(&written.into()))
}

fn metadata(headers: &HeaderMap) -> Result<FileMetadata> {
    let mut metadata = FileMetadata::new();
    for (name, value) in headers {
        if let Some(key) = name.as_str().strip_prefix("x-metadata-") {
            metadata.entry(key.into()).or_insert(value.to_str().map_err(invalid)?.into());
        }
    }
    Ok(metadata)
}

impl Upload {
    async fn write(&self, path: &str, contents: impl AsyncBufRead + Unpin) -> Result<Value> {
        let path = &self.user.resolve(path);
        let written = match path.metadata() {
            Ok(old) if !old.is_file() => {
                return Err(invalid(format_args!("{path:?} is no regular file")));
            }
            Ok(_) => self.overwrite(path, contents).await,
            Err(_) => self.fill(path, contents).await,
        };
        written
            .and_then(|()| replace_metadata(path, &self.metadata))
            .map_err(cannot("write", path))?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let path = path.to_string_lossy();
        Ok(json!({"name": name, "path": path, "type": "file", "metadata": self.metadata}))
    }

    /// An upload that is cut short leaves the old contents.
    async fn overwrite(
        &self,
        path: &Path,
        mut contents: impl AsyncBufRead + Unpin,
    ) -> io::Result<()> {
        let mut whole = File::from_std(tempfile::tempfile()?);
        copy_buf(&mut contents, &mut whole).await?;
        whole.seek(SeekFrom::Start(0)).await?;
        self.fill(path, BufReader::with_capacity(PIECE, whole)).await
    }

    async fn fill(&self, path: &Path, mut contents: impl AsyncBufRead + Unpin) -> io::Result<()> {
        self.user.create_folders(path.parent().unwrap_or(path))?;
        let mut file = File::create(path).await?;
        // The kernel's own files take no owner.
        let _ = fchown(&file, Some(self.user.0.uid), Some(self.user.0.gid));
        copy_buf(&mut contents, &mut file).await.map(drop)
    }
}

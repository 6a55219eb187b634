//! `GET /logs/PATH`: the machine's own log files.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use http::Response;
use rustix::fs::{Dir, FileType, Mode, OFlags, ResolveFlags};
use tokio_util::io::ReaderStream;

use super::messages::{self, Body, Failure, Query};
use crate::context::blocking;

enum Entry {
    File(File),
    /// A page of links.
    Folder(String),
}

pub async fn serve(root: &Path, segments: &[&str], query: &Query) -> Result<Response<Body>, Failure> {
    if query.all("query").next().is_some() {
        return Err(Failure::bad_request("this node does not answer log queries; name a file instead".to_owned()));
    }
    let (root, path) = (root.to_owned(), ["."].iter().chain(segments).collect::<PathBuf>());
    match blocking(move || open(&root, &path)).await {
        Ok(Entry::File(file)) => Ok(messages::streamed_text(ReaderStream::new(tokio::fs::File::from_std(file)))),
        Ok(Entry::Folder(page)) => Ok(messages::whole("text/html; charset=utf-8", page)),
        Err(error) => Err(Failure::not_found(format!("cannot read the log {:?}: {error}", segments.join("/")))),
    }
}

/// A pod with a host path can plant links among the logs, so none may lead out of `root`.
fn open(root: &Path, path: &Path) -> io::Result<Entry> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = File::from(rustix::fs::openat2(File::open(root)?, path, flags, Mode::empty(), ResolveFlags::BENEATH)?);
    match file.metadata()?.file_type() {
        kind if kind.is_file() => Ok(Entry::File(file)),
        kind if kind.is_dir() => listing(Dir::new(file)?).map(Entry::Folder),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

/// Names that would need escaping in a URL or in HTML are left out.
fn listing(folder: Dir) -> io::Result<String> {
    let is_plain = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "._-+@=,~".contains(c));
    let mut links = Vec::new();
    for entry in folder {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy();
        if is_plain(&name) && !matches!(&*name, "." | "..") {
            let slash = if entry.file_type() == FileType::Directory { "/" } else { "" };
            links.push(format!("<a href=\"{name}{slash}\">{name}{slash}</a>\n"));
        }
    }
    links.sort();
    Ok(format!("<pre>\n{}</pre>\n", links.concat()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use http_body_util::BodyExt;

    use super::*;

    #[tokio::test]
    async fn only_what_is_below_the_root_is_served() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().join("log");
        fs::create_dir_all(root.join("apt")).unwrap();
        fs::write(root.join("apt/history.log"), "installed").unwrap();
        fs::write(folder.path().join("secret"), "").unwrap();
        std::os::unix::fs::symlink("../secret", root.join("link")).unwrap();
        let get = async |segments: &[&str]| {
            let response = serve(&root, segments, &Query::default()).await.ok()?;
            Some(response.collect().await.unwrap().to_bytes())
        };
        assert_eq!(get(&["apt", "history.log"]).await.unwrap(), "installed");
        assert_eq!(get(&[]).await.unwrap(), "<pre>\n<a href=\"apt/\">apt/</a>\n<a href=\"link\">link</a>\n</pre>\n");
        assert_eq!((get(&["link"]).await, get(&["..", "secret"]).await), (None, None));
    }
}

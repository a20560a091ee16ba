//! References to images in registries, such as `python:3.13-slim`, and the names that they get here.

/// The registry of a reference that names none.
pub const HUB: &str = "docker.io";
/// Where that one answers.
pub const HUB_API: &str = "registry-1.docker.io";
/// The longest name of an image.
pub const LONGEST_NAME: usize = 63;

/// Whether this is a reference, and not the name of an image.
pub fn is_reference(text: &str) -> bool {
    text.contains([':', '/'])
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(|character| fits_in_name(character) || ":/@[]".contains(character))
}

/// An image's reference with the host and tag that Docker would assume.
pub fn in_full(text: &str) -> String {
    let (host, rest) =
        text.split_once('/').filter(|(host, _)| is_host(host)).unwrap_or((HUB, text));
    let host = if ["index.docker.io", HUB_API].contains(&host) { HUB } else { host };
    let library = if host == HUB && !rest.contains('/') { "library/" } else { "" };
    let tagged = rest.rsplit('/').next().is_some_and(|last| last.contains([':', '@']));
    format!("{host}/{library}{rest}{}", if tagged { "" } else { ":latest" })
}

/// Whether what comes before the first slash is a registry.
pub fn is_host(first_part: &str) -> bool {
    first_part.contains(['.', ':']) || first_part == "localhost"
}

/// The last part of a repository or a file's name, with the tag or the start of the digest.
pub fn name_after(source: &str) -> String {
    let (source, digest) = source.split_once("@sha256:").unwrap_or((source, ""));
    let last = source.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    let (stem, tag) = last.split_once(':').unwrap_or((last, ""));
    let stem =
        [".gz", ".zst", ".tgz", ".tar"].iter().fold(stem, |stem, end| stem.trim_end_matches(end));
    let name = match (tag, digest) {
        ("" | "latest", "") => stem.into(),
        ("" | "latest", _) => format!("{stem}-{digest:.12}"),
        _ => format!("{stem}-{tag}"),
    };
    name.replace(|character| !fits_in_name(character), "-").chars().take(LONGEST_NAME).collect()
}

/// Whether the name of an image may have this character.
pub fn fits_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_.-".contains(character)
}

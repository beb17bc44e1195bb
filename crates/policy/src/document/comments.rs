//! Carries the comments of a document over to its edited form.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::Format;
use super::tree::{Node, Value};

/// A key or a rule: the keys above it with its own text, and its place.
type Token = (String, Range<usize>);

/// `new` with the comments of `old`, each above what it stood above or beside. If that is gone, it
/// goes above the next thing that is not.
pub fn keep_comments(old: &str, new: &str, format: Format) -> String {
    let (before, after) = (tokens(old, format), tokens(new, format));
    let line_start = |at: usize| new[..at].rfind('\n').map_or(0, |end| end + 1);
    let places: HashMap<_, _> =
        after.iter().map(|(name, at)| (name, line_start(at.start))).collect();

    let mut comments = BTreeMap::<usize, Vec<&str>>::new();
    let mut start = 0;
    for line in old.split_inclusive('\n') {
        let is_in_token = |at: usize| {
            let next = before.partition_point(|(_, span)| span.start <= start + at);
            before[..next].last().is_some_and(|(_, span)| span.contains(&(start + at)))
        };
        if let Some((at, _)) = line.match_indices('#').find(|(at, _)| !is_in_token(*at)) {
            let first = before.partition_point(|(_, span)| span.start < start);
            let place = before[first..].iter().find_map(|(name, _)| places.get(name).copied());
            let place = if first == 0 { 0 } else { place.unwrap_or(new.len()) };
            comments.entry(place).or_default().push(line[at..].trim_end());
        }
        start += line.len();
    }

    let (mut merged, mut copied) = (String::new(), 0);
    for (place, texts) in comments {
        let rest = &new[place..];
        let indent = &rest[..rest.len() - rest.trim_start_matches(' ').len()];
        merged += &new[copied..place];
        merged.extend(texts.iter().map(|text| format!("{indent}{text}\n")));
        copied = place;
    }
    merged + &new[copied..]
}

fn tokens(text: &str, format: Format) -> Vec<Token> {
    fn walk(node: &Node, above: &str, found: &mut Vec<Token>) {
        match &node.value {
            Value::Null => {}
            // A file rule stays the same rule when its flags change.
            Value::Scalar(text) if above.ends_with("\0fs") => {
                let path = text.rsplit_once(':').map_or(&**text, |(path, _)| path);
                found.push((format!("{above}\0{path}"), node.span.clone()));
            }
            Value::Scalar(text) => found.push((format!("{above}\0{text}"), node.span.clone())),
            Value::List(items) => items.iter().for_each(|item| walk(item, above, found)),
            Value::Map(entries) => {
                for (key, value) in entries {
                    walk(key, above, found);
                    walk(value, &format!("{above}\0{}", key.scalar().unwrap_or_default()), found);
                }
            }
        }
    }
    let mut found = Vec::new();
    if let Ok(root) = Node::parse(text, format) {
        walk(&root, "", &mut found);
    }
    found.sort_by_key(|(_, span)| span.start);
    found
}

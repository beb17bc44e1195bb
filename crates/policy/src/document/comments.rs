//! Copies the comments of a policy document into its edited version.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::format::Format;
use super::tree::{Node, Value};

/// A key or a rule in a document. The string identifies it by its parent keys and its own text, and
/// the range is its position.
type Token = (String, Range<usize>);

/// Returns `new` with the comments of `old` inserted.
///
/// Each comment goes above the key or rule that it stood above or beside. If that item was removed,
/// the comment goes above the next item that remains.
pub fn keep_comments(old: &str, new: &str, format: Format) -> String {
    let (old_tokens, new_tokens) = (tokens(old, format), tokens(new, format));
    let line_start = |offset: usize| new[..offset].rfind('\n').map_or(0, |end| end + 1);
    let new_lines: HashMap<_, _> =
        new_tokens.iter().map(|(name, span)| (name, line_start(span.start))).collect();

    let mut comments = BTreeMap::<usize, Vec<&str>>::new();
    let mut start = 0;
    for line in old.split_inclusive('\n') {
        let is_in_token = |column: usize| {
            let next = old_tokens.partition_point(|(_, span)| span.start <= start + column);
            old_tokens[..next].last().is_some_and(|(_, span)| span.contains(&(start + column)))
        };
        if let Some((column, _)) = line.match_indices('#').find(|(column, _)| !is_in_token(*column))
        {
            let first = old_tokens.partition_point(|(_, span)| span.start < start);
            let target =
                old_tokens[first..].iter().find_map(|(name, _)| new_lines.get(name).copied());
            let target = if first == 0 { 0 } else { target.unwrap_or(new.len()) };
            comments.entry(target).or_default().push(line[column..].trim_end());
        }
        start += line.len();
    }

    let (mut merged, mut copied) = (String::new(), 0);
    for (target, texts) in comments {
        let rest = &new[target..];
        let indent = &rest[..rest.len() - rest.trim_start_matches(' ').len()];
        merged += &new[copied..target];
        merged.extend(texts.iter().map(|text| format!("{indent}{text}\n")));
        copied = target;
    }
    merged + &new[copied..]
}

fn tokens(text: &str, format: Format) -> Vec<Token> {
    fn walk(node: &Node, parent_keys: &str, found: &mut Vec<Token>) {
        match &node.value {
            Value::Null => {}
            // A file rule is identified by its path alone, so that it keeps its comment when its
            // flags change.
            Value::Scalar(text) if parent_keys.ends_with("\0fs") => {
                let path = text.rsplit_once(':').map_or(&**text, |(path, _)| path);
                found.push((format!("{parent_keys}\0{path}"), node.span.clone()));
            }
            Value::Scalar(text) => {
                found.push((format!("{parent_keys}\0{text}"), node.span.clone()))
            }
            Value::List(items) => items.iter().for_each(|item| walk(item, parent_keys, found)),
            Value::Map(entries) => {
                for (key, value) in entries {
                    walk(key, parent_keys, found);
                    walk(
                        value,
                        &format!("{parent_keys}\0{}", key.scalar().unwrap_or_default()),
                        found,
                    );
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

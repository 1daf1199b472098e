//! Anthropic's tools that the client runs and that a request names only by type, as Claude knows them by heart.

use serde_json::{Map, Value, json};

/// The description and the schema of the tool of this type, such as `bash_20250124`.
pub(super) fn define(kind: &str) -> Option<(&'static str, Map<String, Value>)> {
    let (family, version) = kind.rsplit_once('_')?;
    let text = |description: &str| json!({"type": "string", "description": description});
    let editing = |commands: &[&str], inserted: &str| {
        let mut properties = json!({
            "command": {"type": "string", "enum": commands},
            "path": text("The file or folder."),
            "view_range": {
                "type": "array", "items": {"type": "integer"},
                "description": "For view: the first and the last line, counted from 1. A last of -1 is the end.",
            },
            "file_text": text("For create: all that the file is to hold."),
            "old_str": text("For str_replace: the text to replace, which must occur exactly once."),
            "new_str": text("For str_replace: the text to put in its place."),
            "insert_line": {"type": "integer", "description": "For insert: the line to insert after, or 0."},
        });
        properties[inserted] =
            text(if inserted == "new_str" { "The text to put in." } else { "For insert: the text." });
        properties
    };
    let (description, properties, required) = match family {
        "bash" => (
            "Run a command in a Bash shell, which keeps its state between calls.",
            json!({
                "command": text("The command line."),
                "restart": {"type": "boolean", "description": "Start a new shell, in place of running a command."},
            }),
            json!([]),
        ),
        "text_editor" => {
            let commands = ["view", "create", "str_replace", "insert", "undo_edit"];
            // The later versions have no undo, and the latest renamed the inserted text.
            let commands = if version < "20250429" { &commands[..] } else { &commands[..4] };
            let inserted = if version < "20250728" { "new_str" } else { "insert_text" };
            ("View, create and edit text files.", editing(commands, inserted), json!(["command", "path"]))
        }
        "memory" => {
            let commands = ["view", "create", "str_replace", "insert", "delete", "rename"];
            let mut properties = editing(&commands, "insert_text");
            properties["old_path"] = text("For rename: the present path.");
            properties["new_path"] = text("For rename: the new path.");
            let description = "Keep notes that outlast this conversation, in files under /memories. \
                               View that folder before you start a task.";
            (description, properties, json!(["command"]))
        }
        _ => return None,
    };
    let schema = [("type", "object".into()), ("properties", properties), ("required", required)];
    Some((description, schema.into_iter().map(|(key, value)| (key.into(), value)).collect()))
}

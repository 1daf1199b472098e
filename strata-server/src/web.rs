//! Serves the chat page, whose files are embedded so that it works offline.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// The page shows a model's output, so the browser is told to load nothing from anywhere else.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! embed {
    ($($file:literal)+) => { [$((concat!("/web/", $file), include_str!(concat!("../web/", $file)))),+] };
}

/// The page's routes. They need no API key, since the page is where the user enters it.
pub(crate) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let scripts = embed!(
        "api.js" "app.js" "chat.js" "dom.js" "markdown.js" "message.js" "monitor.js" "settings.js"
        "vendor/dompurify.js" "vendor/idb-keyval.js" "vendor/marked.js"
    );
    let kinds: [(_, &[_]); 4] = [
        ("text/html; charset=utf-8", &[("/", include_str!("../web/index.html"))]),
        ("text/javascript; charset=utf-8", &scripts),
        ("text/css; charset=utf-8", &embed!("style.css")),
        ("image/svg+xml", &embed!("icon.svg")),
    ];
    let mut router = Router::new();
    for (kind, files) in kinds {
        for &(path, body) in files {
            let headers = [
                (header::CONTENT_TYPE, kind),
                (header::CONTENT_SECURITY_POLICY, POLICY),
                (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
                (header::CACHE_CONTROL, "no-cache"),
            ];
            router = router.route(path, get(move || async move { (headers, body) }));
        }
    }
    router
}

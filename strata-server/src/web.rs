//! Serves the chat page, whose files are embedded so that it works offline.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// The page shows a model's output, so the browser is told to load nothing from anywhere else.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; font-src 'self'; img-src 'self' data:; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! embed {
    ($($file:literal)+) => { [$((concat!("/web/", $file), include_bytes!(concat!("../web/", $file)).as_slice())),+] };
}

/// The page's routes. They need no API key, since the page is where the user enters it.
pub(crate) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let scripts = embed!(
        "app.js" "clipboard.js" "dom.js" "notices.js" "signal.js"
        "chat/answers.js" "chat/attachments.js" "chat/composer.js" "chat/current.js" "chat/editor.js"
        "chat/pictures.js" "chat/request.js" "chat/scrolling.js" "chat/thread.js" "chat/turn-views.js"
        "markdown/code.js" "markdown/formulas.js" "markdown/library.js" "markdown/maths.js" "markdown/shapes.js"
        "markdown/syntax.js" "markdown/tables.js" "markdown/view.js"
        "monitor/samples.js" "monitor/view.js"
        "server/api.js" "server/model.js"
        "settings/dialog.js" "settings/values.js"
        "sidebar/deleted.js" "sidebar/drawer.js" "sidebar/list.js" "sidebar/transfer.js"
        "store/archive.js" "store/conversations.js" "store/database.js" "store/deleted.js" "store/drafts.js"
        "store/search.js" "store/shelves.js" "store/tabs.js" "store/turns.js" "store/v1.js"
        "vendor/highlight.js" "vendor/idb.js" "vendor/marked.js" "vendor/temml.js"
    );
    let styles = embed!(
        "style/answer.css" "style/base.css" "style/chat.css" "style/monitor.css" "style/sidebar.css"
        "vendor/temml.css"
    );
    let kinds: [(_, &[(_, &[u8])]); 5] = [
        ("text/html; charset=utf-8", &[("/", include_bytes!("../web/index.html"))]),
        ("text/javascript; charset=utf-8", &scripts),
        ("text/css; charset=utf-8", &styles),
        ("image/svg+xml", &embed!("icon.svg")),
        ("font/woff2", &embed!("vendor/Temml.woff2" "vendor/noto-sans-math.woff2")),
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

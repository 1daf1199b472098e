"""How an answer is shown."""

import random

from playwright.sync_api import expect

from .kit import PLAIN_HOST, begin, box, button, exchange, finish, reload, visit

SHOW = """async (texts) => {
    const { MarkdownView } = await import("./web/markdown/view.js");
    const view = new MarkdownView("answer");
    for (const text of texts) view.show(text, true);
    const formulas = [...view.node.querySelectorAll("tex-formula")];
    const sources = formulas.map((node) => node.querySelector("annotation, code").textContent.trim());
    for (const node of formulas) node.replaceChildren("ƒ");
    return { html: view.node.innerHTML, text: view.node.textContent, sources };
}"""

PLAIN = [
    "2*3*4 = 24",
    "a*b + c*d, (x+1)*(y+1)*2 and 2*π*r",
    "x**2 + y**2 = z**2",
    "5~10 or 20~30, ~5 ms to ~9 ms",
    "__init__ and snake_case_name",
    "It costs $5 or $10, $5-$10, US$3 and 20$/30$ or 5 $ or 6 $.",
    "Set $HOME/$USER and $PATH.",
    "handlers[0](event) and Vec<String> & more",
    r"C:\Users\.ssh, \\server\share and \{a\}",
    "2*-3*4, A* and B*, 3*√2*5",
    "src/**/*.js and lib/**/*.ts, src/*.c or lib/*.h",
    "*.js and src/*.ts, **/*.py and **/*.rs",
    "echo ${a}${b}",
    "cp $HOME/$(date) .",
    "From cheap ($) to dear ($$$)",
    "Either $$ or $$$",
    "$ 5 + $ 6",
    "用f(**a)和g(**b)算x**2和y**2",
    r"An open \( and a closed \]",
]

FORMULAS = {
    r"\(x^2\) and $\frac{a}{b}$": ["x^2", r"\frac{a}{b}"],
    r"$a_1 * b_1$, $ a_2 * b_2 $, the $n$th, 2 $x$ for $5": ["a_1 * b_1", "a_2 * b_2", "n", "x"],
    r"**So $x^*y$ holds** $\$5$ `$a$`": ["x^*y", r"\$5"],
    "Then:\n$$\na\n=\n- b \\\\[2pt]\n+ c\n$$\nand \\[ d \\] or $$e$$.": ["a\n=\n- b \\\\[2pt]\n+ c", "d", "e"],
    "1. Item\n   \\[\n   x\n   \\]": ["x"],
    "\\begin{align*}a &= b\\end{align*}": ["\\begin{align*}a &= b\\end{align*}"],
    "| a | b |\n|---|---|\n| $|x|$ | $\\|y\\|$ |": ["|x|", r"\|y\|"],
    "设$x$为正": ["x"],
}

MARKUP = {
    "**2*3*4** *a* **A**pple ~~no~~": "<p><strong>2*3*4</strong> <em>a</em> <strong>A</strong>pple <del>no</del></p>",
    "这是**重点**内容": "<p>这是<strong>重点</strong>内容</p>",
    "用Rust**很**快 (*a*) -*b*-": "<p>用Rust<strong>很</strong>快 (<em>a</em>) -<em>b</em>-</p>",
    "**注意：**这是**“重点”**和**`a`**的": "<p><strong>注意：</strong>这是<strong>“重点”</strong>和<strong><code>a</code></strong>的</p>",
    "**Note:**see **/usr**/**b**": "<p><strong>Note:</strong>see <strong>/usr</strong>/<strong>b</strong></p>",
    "3. a\n2. b\n\nor\n\n1. c\n1. d": '<ol start="3"><li>a</li><li value="2">b</li></ol><p>or</p><ol start="1"><li>c</li><li>d</li></ol>',
    "| a<br>b `<br>` |\n|-|": '<table><tr><th class="left">a<br>b <code>&lt;br&gt;</code></th></tr></table>',
    "&lt; &copy; `&lt;` \\*": "<p>&lt; © <code>&amp;lt;</code> *</p>",
    "3. a\n   - [x] b": '<ol start="3"><li>a<ul><li>☑ b</li></ul></li></ol>',
    "| `a|b` |\n|--:|": '<table><tr><th class="right"><code>a|b</code></th></tr></table>',
}


def test_plain_text_keeps_every_character(page):
    assert [page.evaluate(SHOW, [text])["text"] for text in PLAIN] == PLAIN


def test_formulas_are_found_whole(page):
    assert {text: page.evaluate(SHOW, [text])["sources"] for text in FORMULAS} == FORMULAS


def test_markup_still_works(page):
    assert {text: page.evaluate(SHOW, [text])["html"] for text in MARKUP} == MARKUP


def test_a_table_drops_no_cell(page, relay):
    exchange(page, relay, "Q", "| a | b |\n|---|---|\n| P(A|B) | one |\n| x | y | z |\n| $5 | $6 |\nc \\| d | e")
    expect(page.locator("td")).to_have_text(["P(A|B)", "one", "x", "y | z", "$5", "$6", "c | d", "e"])


def test_an_answer_looks_the_same_however_it_was_cut(page):
    blocks = [*PLAIN, *FORMULAS, *MARKUP, "# Title", "1. One", "2. Two", "> Quote", "---", "```\na\n\nb\n```", "A\r\nB"]
    for seed in range(8):
        chance = random.Random(seed)
        text = "\n\n".join(chance.choices(blocks, k=16))
        cuts = sorted(chance.sample(range(len(text)), len(text) // 4))
        assert page.evaluate(SHOW, [*(text[:cut] for cut in cuts), text]) == page.evaluate(SHOW, [text]), seed


def test_reasoning_is_typeset_as_it_grows_and_after_a_reload(page, relay):
    stream = begin(page, relay, "Q")
    stream.say("So $x^2$ is 2*3*4", "reasoning_content")
    page.get_by_text("Thinking…").click()
    expect(page.locator(".thoughts msup")).to_be_visible()
    stream.say(r" or \(\frac12\).", "reasoning_content")
    expect(page.locator(".thoughts mfrac")).to_be_visible()
    finish(page, stream, "A")
    reload(page)
    page.get_by_text("Reasoning").click()
    expect(page.locator(".thoughts math")).to_have_count(2)
    expect(page.locator(".thoughts")).to_contain_text("2*3*4")


def test_libraries_load_when_they_are_needed(tab, relay):
    fetched = set()
    tab.on("request", lambda request: fetched.add(request.url.rpartition("/")[2]))
    page = visit(tab, relay.url)
    exchange(page, relay, "Q", "Plain")
    assert not fetched & {"temml.js", "temml.css", "highlight.js"}
    # One that cannot be fetched at first is fetched later.
    page.route("**/temml.js", lambda route: route.abort(), times=1)
    exchange(page, relay, "Q", r"\(x^2\), $\frac{a}{b}$ and $\nonsense{$")
    expect(page.locator("math msup, math mfrac")).to_have_count(2)
    expect(page.locator("tex-formula code")).to_have_text(r"\nonsense{")
    assert "highlight.js" not in fetched
    exchange(page, relay, "Q", '```rust\nfn main() { "<b>" }\n```\n\n```unheard-of\nfn\n```')
    expect(page.locator("pre")).to_have_text(['fn main() { "<b>" }', "fn"])
    expect(page.locator(".hljs-keyword")).to_have_text(["fn"])


def test_markup_from_the_model_or_the_user_stays_text(page, relay):
    markup = '<img src="/a.png" onerror="document.title=1"><script>document.title=1</script>'
    links = "![cat](https://example.com/b.png) [link](javascript:document.title=1)"
    latex = r"$\href{javascript:document.title=1}{x}$ $\includegraphics{/c.png}$ $$x\tag{1}\label{send}$$"
    exchange(page, relay, markup, f"{markup}\n\n{links}\n\n{latex}\n\n```html\n{markup}\n```")
    expect(page.locator("math")).to_have_count(1)
    expect(page.locator(".hljs-name").first).to_be_visible()
    expect(page.locator(".bubble, .answer > p:first-child, pre")).to_have_text([markup] * 3)
    expect(page.locator(".answer [href]")).to_have_text(["cat"])
    expect(page.locator("article :is(img, script, [id]), #conversations img")).to_have_count(0)
    expect(page).to_have_title("Strata")


def test_nesting_without_end_is_shown_as_text(page, relay):
    exchange(page, relay, "Q", "> " * 20_000 + "deep")
    expect(page.locator(".answer")).to_contain_text("> deep")


def test_a_selection_stays_while_the_answer_grows(page, relay):
    stream = begin(page, relay, "Q", "First second")
    page.locator(".answer p").dblclick(position={"x": 10, "y": 10})
    finish(page, stream, " third.\n\nMore.")
    assert page.evaluate("getSelection().toString()") == "First"


def test_growing_code_is_copied_with_and_without_https(tab, relay):
    for host, is_secure in [("127.0.0.1", True), (PLAIN_HOST, False)]:
        page = visit(tab, relay.url.replace("127.0.0.1", host))
        assert page.evaluate("isSecureContext") == is_secure
        stream = begin(page, relay, "Q")
        stream.say(f"```python\nprint('{host}')")
        button(page.locator("code-block"), "Copy").hover()
        page.mouse.down()
        stream.say("\nmore()" * 60)
        expect(page.locator("pre")).to_contain_text("more()")
        page.mouse.up()
        expect(button(page, "Copied")).to_be_attached()
        box(page).press("Control+V")
        expect(box(page)).to_have_value(f"print('{host}')" + "\nmore()" * 60)

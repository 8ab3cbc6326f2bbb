"""The console in headless Chromium, against real processes, a scripted model and a real one."""

import contextlib
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tailrace.protocol.events import Text
from tailrace.protocol.metrics.totals import Totals, bucket_fields
from tailrace.protocol.queue.cell import Scripts
from tailrace.protocol.records import unpack
from tailrace.protocol.reports import CARD_LIFETIME, ModelCard, TierReport, encode_cards
from tests.cli.batch.support import Files
from tests.gateway.batches.support import InboxProducer, line
from tests.protocol.support import Hands, report
from tests.support.browser import CHROMIUM, chromium
from tests.support.deployment import Deployment
from tests.support.processes import wait_until
from tests.support.scripted import scripted_checkpoint
from tests.support.vision import image, tiny_vision_checkpoint
from tests.worker.scripts import ANSWER, CITIES, HERMES, PLAIN, SCRIPTS, THOUGHT, hermes_call

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
expect.set_options(timeout=30_000)

CELL, KEY, USER_KEY = "console", "open-sesame", "side-door"
MODEL = "<u>model</u>&amp;" + "wide" * 10
BATCH = "<s>batch</s>"
MUSING = "<marquee>Hmm</marquee>"
SAYING = "<script>alert(1)</script><img src=//x.invalid onerror=alert(2)> &lt;"
TOOL, ARGUMENTS = "<i>tool</i>", {"html": "<iframe src=javascript:alert(3)>"}
INJECTED = "u, s, marquee, i, iframe, body script, [onerror]"
LONG = " ".join(map(str, range(1000, 1600)))
RECITALS = SCRIPTS | {
    "[markup]": f"<think>\n{MUSING}\n</think>\n\n{SAYING}{hermes_call(TOOL, ARGUMENTS)}",
    "[count]": LONG,
    "[endless]": hermes_call("weather", {"city": " ".join(map(str, range(2000, 2600)))}),
}
# Quicker than loading the page for each test.
START_AGAIN = """async () => {
  location.hash = "#/playground";
  await new Promise(requestAnimationFrame);
  for (const field of document.querySelectorAll("input, textarea")) field.value = "";
  for (const picker of document.querySelectorAll("select")) picker.selectedIndex = 0;
  document.querySelector("[aria-expanded=true]")?.click();
  document.querySelector("#clear").click();
}"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, redis_server):
    folder = tmp_path_factory.mktemp(CELL)
    reciter = scripted_checkpoint(folder / "reciter", RECITALS, **HERMES)
    with Deployment(folder, redis_server.url, CELL) as fleet:
        options = ["--dtype", "float32", "--lease", 1.5, "--kv-cache-size", "16MiB"]
        fleet.reciter, fleet.options = reciter, options
        (folder / "keys.toml").write_text(f'[search]\nkey = "{USER_KEY}"')
        keys = ["--api-key", KEY, "--key-file", folder / "keys.toml"]
        fleet.front = fleet.gateway(*keys, "--expect-model", "unserved")
        fleet.workers = [fleet.worker(reciter, *options, name=MODEL) for _ in range(2)]
        seer = fleet.worker(tiny_vision_checkpoint(folder / "seer"), *options, name="seer")
        for process in (fleet.front, *fleet.workers, seer):
            process.wait_ready()
        yield fleet


@pytest.fixture(scope="module")
def tab(fleet):
    with chromium() as browser:
        yield browser.new_page()


@pytest.fixture
def page(fleet, tab):
    """The playground, unlocked. No test may reach another origin, or leave an error behind."""
    urls, errors = [], []
    listeners = {
        "request": lambda request: urls.append(request.url),
        "console": lambda message: errors.append(message.text),
        "pageerror": lambda error: errors.append(error.message),
        "dialog": lambda dialog: (errors.append(dialog.message), dialog.dismiss()),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.tolerated = "status of 401"
    if tab.url == "about:blank":
        tab.goto(f"{fleet.front.url}/#/playground")
        unlock(tab)
    else:
        tab.evaluate(START_AGAIN)
    tab.get_by_label("Model").select_option(MODEL)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert [url for url in urls if not url.startswith((f"{fleet.front.url}/", "data:"))] == []
    assert [url for url in urls if KEY in url] == []
    assert [error for error in errors if not re.search(tab.tolerated, error)] == []


def unlock(page, key=KEY):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.insert_text(key)
    page.keyboard.press("Enter")


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def offer_the_example(page):
    """A required call would force tokens that are not in the script."""
    button(page, "Use an example").click()
    page.get_by_label("Tool choice").select_option("auto")


def reload(page):
    """Forgets the model that an earlier test has picked."""
    page.reload()
    expect(page.locator("#link")).to_have_text("Live")


def finished(page, number=0):
    reply = page.locator(".assistant").nth(number)
    reply.locator(".facts").wait_for()
    return reply


def tab_to(page, target, key="Tab"):
    target = target.element_handle()
    for _ in range(30):
        page.keyboard.press(key)
        if target.evaluate("element => element === document.activeElement"):
            assert target.evaluate("element => getComputedStyle(element).outlineStyle") == "solid"
            return
    pytest.fail(f"{key} never reaches {target}")


@contextlib.contextmanager
def frozen_in_mid_reply(fleet, page, cue="[count]", shown=".assistant .text"):
    """Asks for a long text, and stops the workers early in it. Yields the job and its worker."""

    def running():
        for worker in fleet.redis.zrange(fleet.keys.workers, 0, -1):
            for job in fleet.redis.smembers(f"{fleet.keys.prefix}held:{worker.decode()}"):
                if sum(len(record.events) for record in logged(fleet, job.decode())) > 40:
                    return job.decode()
        return None

    def freeze():
        job = wait_until(running, interval=0.002)
        for worker in fleet.workers:
            worker.signal(signal.SIGSTOP)
        return job, fleet.holder(job, fleet.workers)

    try:
        with ThreadPoolExecutor() as pool:
            frozen = pool.submit(freeze)
            say(page, cue)
        expect(page.locator(shown)).to_contain_text("000")
        yield frozen.result()
    finally:
        for worker in fleet.workers:
            worker.signal(signal.SIGCONT)
        # Their leases may have ended meanwhile, and then the page would choose another model.
        wait_until(lambda: [r["model"] for r in fleet.reports()].count(MODEL) >= len(fleet.workers))


def logged(fleet, job):
    return unpack(fleet.redis.get(fleet.keys.log(job)) or b"")


def is_cancelled(fleet, job):
    return getattr(logged(fleet, job)[-1].events[-1], "code", None) == "cancelled"


def written(fleet, job):
    records = logged(fleet, job)
    return "".join(e.text for record in records for e in record.events if isinstance(e, Text))


def pieces(reply):
    """The answer's stretches of text, and the marks between them."""
    return reply.locator(".text").evaluate("text => [...text.childNodes].map(x => x.textContent)")


def test_the_page_needs_no_key_but_shows_nothing_until_it_has_the_right_one(page):
    page.get_by_role("button", name="Forget key").click()
    unlock(page, "wrong")
    expect(page.locator("#gate").get_by_role("alert")).to_have_text("The gateway refused that key.")
    assert "wide" not in page.content()
    unlock(page)
    expect(page.get_by_label("Model")).to_have_value(MODEL)
    assert page.evaluate("localStorage.length + document.cookie.length") == 0


def test_markup_stays_text_and_nothing_scrolls_sideways_on_a_phone(fleet, page):
    producer = InboxProducer(fleet.redis, CELL)
    models = [MODEL, MODEL, MODEL, "unserved"]
    producer.send([line(str(n), model=m, max_tokens=2) for n, m in enumerate(models)], BATCH)
    letter = {"id": "<u>dead</u>", "format": 1, "job": "{}", "queue": "seer"}
    fleet.redis.xadd(fleet.keys.dead_letters, letter)
    page.set_viewport_size({"width": 360, "height": 740})
    offer_the_example(page)
    page.get_by_role("button", name="Show prompt").click()
    say(page, "<u>[markup]</u>")

    reply = finished(page)
    assert reply.locator(".text").all_text_contents() == [MUSING, SAYING]
    assert reply.locator(".call code").text_content() == TOOL
    assert json.loads(reply.locator(".arguments").text_content()) == ARGUMENTS
    expect(page.get_by_label("Rendered prompt")).to_contain_text(SAYING)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("#transcript").evaluate("x => x.scrollWidth === x.clientWidth")

    page.get_by_role("link", name="Overview").click()
    expect(page.locator("#batches tr", has_text=BATCH)).to_contain_text("3 / 4 or more")
    expect(page.locator("#workers tr", has_text=MODEL)).to_have_count(2)
    expect(page.locator("#problems")).to_contain_text("unserved")
    expect(page.locator("#dead")).to_contain_text(letter["id"])
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_role("link", name="Usage").click()
    expect(page.locator("#usage-by-day")).to_contain_text(MODEL)
    assert page.locator(INJECTED).count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.set_viewport_size({"width": 1280, "height": 720})


def test_a_users_key_gets_only_the_playground_and_an_admin_sees_what_it_used(page):
    def enter(key):
        button(page, "Forget key").click()
        unlock(page, key)

    page.tolerated += "|status of 403"
    enter(USER_KEY)
    try:
        for view in ("Overview", "Usage"):
            page.get_by_role("link", name=view).click()
            expect(page.get_by_text("This key does not see the fleet")).to_be_visible()
            expect(page.locator("table:visible, .problem:visible:not(:empty)")).to_have_count(0)
        page.get_by_role("link", name="Open the playground").click()
        page.get_by_label("Model").select_option(MODEL)
        say(page, "[markup]")
        expect(finished(page)).to_contain_text(SAYING)
    finally:
        enter(KEY)
    page.get_by_role("link", name="Usage").click()
    cells = page.locator("#usage-by-day tr", has_text="search").get_by_role("cell")
    expect(cells.nth(2)).to_have_text(MODEL)
    expect(cells.nth(3)).to_have_text("1")
    expect(page.locator("#usage-by-key")).to_contain_text("search")
    page.get_by_role("link", name="Overview").click()
    expect(page.locator("#workers")).to_contain_text("fp_")


def test_tiers_are_shown_while_a_worker_has_any(page, redis_server):
    worker, card = Hands(redis_server.url, CELL, lease=60), page.locator("#tiers-card")
    worker.count({"tier_hit_tokens:disk": 6000, "tier_evictions:disk": 2})
    worker.heartbeat(0, report(tiers={"disk": TierReport(size=2**35, used=2**30, restores=True)}))
    page.get_by_role("link", name="Overview").click()
    row = ["disk", "1.0 GiB / 32.0 GiB", "1", "6,000", "2", "0"]
    try:
        expect(card.get_by_role("cell")).to_have_text(row)
    finally:
        worker.heartbeat(0, alive=False)
    expect(card).to_be_hidden()


def test_shards_are_shown_and_one_that_is_away_is_marked(page):
    def with_shards(route):
        fleet = route.fetch().json()
        away = {"name": "main#7", "master": "10.0.0.2:6379", "is_away": True}
        route.fulfill(json=fleet | {"shards": [*fleet["shards"], away], "totals": {}})

    page.get_by_role("link", name="Overview").click()
    expect(page.locator("#workers")).to_be_visible()
    expect(card := page.locator("#shards-card")).to_be_hidden()
    page.route("**/v1/fleet", with_shards)
    expect(card.locator(".badge")).to_have_text(["up", "away"])
    expect(card).to_contain_text("10.0.0.2:6379")
    page.unroute_all(behavior="ignoreErrors")
    expect(card).to_be_hidden()


def test_the_policy_lets_no_string_become_markup(page):
    page.tolerated = "TrustedHTML"
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<u>'")
    page.evaluate("null")  # By now the complaint has arrived.


def test_a_tool_is_called_and_answered_by_keyboard_alone(page):
    keyboard = page.keyboard
    tab_to(page, page.get_by_role("button", name="Use an example"))
    keyboard.press("Enter")
    tab_to(page, page.get_by_label("Tool choice"), "Shift+Tab")
    keyboard.press("Home")
    tab_to(page, page.get_by_label("Message", exact=True), "Shift+Tab")
    keyboard.insert_text("[calls]")
    keyboard.press("Enter")
    reply = finished(page)
    assert reply.locator(".reasoning .text").text_content() == THOUGHT
    assert list(map(json.loads, reply.locator(".arguments").all_text_contents())) == CITIES

    expect(page.get_by_label("Result of weather").first).to_be_focused()
    keyboard.insert_text("rain")
    keyboard.press("Enter")
    keyboard.insert_text("sun [result]")
    with page.expect_request("**/completions") as sent:
        keyboard.press("Enter")
    _, asking, *results = sent.value.post_data_json["messages"]
    ids = [call["id"] for call in asking["tool_calls"]]
    answers = {result["tool_call_id"]: result["content"] for result in results}
    assert answers == dict(zip(ids, ["rain", "sun [result]"], strict=True))
    assert pieces(finished(page, 1)) == [ANSWER]
    expect(finished(page, 1)).to_contain_text(re.compile(r"Prompt\d+ tokens \(\d+ cached\)"))
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    expect(finished(page, 1).locator(".facts")).to_be_in_viewport()


def test_the_rendered_prompt_follows_the_settings_and_the_draft(page):
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Message", exact=True).fill("Hello")
    page.get_by_role("button", name="Show prompt").click()
    turns = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n"
    expect(page.get_by_label("Rendered prompt")).to_contain_text("Hello")
    assert page.get_by_label("Rendered prompt").text_content() == f"{turns}<|im_start|>assistant\n"


def test_an_image_that_one_model_refuses_is_kept_for_one_that_can_see(page):
    page.tolerated = "status of 400"
    file = {"name": "<u>.png", "mimeType": "image/png", "buffer": image()}
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach image").click()
    chooser.value.set_files(file)
    page.get_by_role("button", name="Remove <u>.png").wait_for()
    page.get_by_label("Max tokens").fill("3")
    say(page, "What?")
    expect(page.locator("#problem")).to_contain_text(re.compile("image|image"))
    expect(page.get_by_label("Message", exact=True)).to_have_value("What?")

    page.get_by_label("Model").select_option("seer")
    page.get_by_role("button", name="Send").click()
    prompt = re.search(r"Prompt(\d+) tokens", finished(page).text_content())
    assert int(prompt[1]) > 5 * 9  # The image's tiles; the words alone are 24 tokens.
    assert page.locator(".user img").evaluate("img => img.naturalWidth") == 48


def test_a_setting_that_cannot_be_sent_is_named(page):
    page.get_by_label("Temperature").fill("3")
    say(page, "Hi")
    expect(page.locator("#problem")).to_contain_text("Temperature: ")
    page.get_by_label("Tools, as JSON").fill("[{")
    say(page, "Hi")
    expect(page.locator("#problem")).to_contain_text("The tools are not valid JSON")
    page.get_by_label("Tools, as JSON").fill("")
    expect(page.locator("#problem")).to_be_empty()
    page.get_by_label("Temperature").fill("")
    page.get_by_label("Seed").fill(str(2**53 + 1))  # JavaScript would round it.
    say(page, "Hi")
    expect(page.locator("#problem")).to_contain_text("Seed: ")


def test_the_example_is_added_once_and_costs_nothing_that_was_typed(page):
    tools, own = page.get_by_label("Tools, as JSON"), {"function": {"name": "mine"}}
    tools.fill("[{")
    button(page, "Use an example").click()
    expect(page.locator("#tools-problem")).to_contain_text("not valid JSON")
    expect(tools).to_have_value("[{")
    tools.fill(json.dumps(own))
    button(page, "Use an example").dblclick()
    first, example = json.loads(tools.input_value())
    assert (first, example["function"]["name"]) == (own, "weather")
    expect(page.locator("#tools-problem")).to_be_empty()


def test_a_real_model_calls_the_example_and_then_answers(fleet, page, smol):
    with fleet.worker(smol, "--kv-cache-size", "64MiB", name="smol") as worker:
        worker.wait_ready()
        page.get_by_label("Model").select_option("smol")
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Max tokens").fill("60")
        button(page, "Use an example").click()
        say(page, "What's the weather in Paris?")
        assert json.loads(finished(page).locator(".arguments").text_content()) == {"city": "Paris"}
        page.get_by_label("Result of weather").fill("Sunny, 21 degrees")
        with page.expect_request("**/completions") as sent:
            button(page, "Send results").click()
        assert sent.value.post_data_json["tool_choice"] == "auto"
        expect(finished(page, 1).locator(".text")).not_to_be_empty()


def test_a_call_cut_by_the_token_limit_is_not_offered_but_the_one_before_is(page):
    offer_the_example(page)
    say(page, "[calls]")
    whole = int(re.search(r"Output(\d+) tokens", finished(page).text_content())[1])
    button(page, "Clear").click()
    page.get_by_label("Max tokens").fill(str(whole - 7))
    say(page, "[calls]")
    expect(finished(page).locator(".call").last).to_contain_text("unfinished")
    expect(page.get_by_label("Result of weather")).to_have_count(1)
    with page.expect_request("**/completions") as sent:
        button(page, "Send results").click()
    _, asking, _ = sent.value.post_data_json["messages"]
    assert [json.loads(call["function"]["arguments"]) for call in asking["tool_calls"]] == CITIES[
        :1
    ]
    finished(page, 1)


def test_a_call_stopped_midway_is_not_offered_and_the_conversation_goes_on(fleet, page):
    offer_the_example(page)
    with frozen_in_mid_reply(fleet, page, "[endless]", ".arguments"):
        button(page, "Stop").click()
        expect(finished(page)).to_contain_text("Stopped.")
    expect(page.locator(".call")).to_contain_text("unfinished")
    assert page.locator(".result, .go-on").count() == 0
    page.get_by_label("Max tokens").fill("1")
    with page.expect_response("**/completions") as answer:
        say(page, "Never mind.")
    assert answer.value.ok
    assert "tool_calls" not in answer.value.request.post_data
    finished(page, 1)


def test_a_double_click_sends_once_or_stops_once(fleet, page):
    message = page.get_by_label("Message", exact=True)
    message.fill("[plain]")
    button(page, "Send").dblclick()
    assert pieces(finished(page)) == [PLAIN]
    button(page, "Clear").click()
    with frozen_in_mid_reply(fleet, page):
        message.fill("A draft")
        button(page, "Stop").dblclick(delay=50)
        expect(finished(page)).to_contain_text("Stopped.")
    expect(message).to_have_value("A draft")
    assert page.locator(".user").count() == 1


def test_a_key_that_is_held_sends_no_empty_results(page):
    offer_the_example(page)
    page.get_by_label("Message", exact=True).fill("[calls]")
    page.keyboard.down("Enter")
    expect(page.get_by_label("Result of weather").first).to_be_focused()
    for _ in CITIES:
        page.keyboard.down("Enter")
    page.keyboard.up("Enter")
    assert page.locator(".assistant").count() == 1


def test_images_are_dropped_anywhere_and_removed_singly_and_never_replace_pasted_text(page):
    is_taken = """(target, [kind, types, bytes]) => {
      const data = new DataTransfer();
      data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
      for (const type of types) data.setData(type, "cells");
      const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
      const event = new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options);
      return !target.dispatchEvent(event);
    }"""
    box, data = page.get_by_label("Message", exact=True), list(image())
    assert not box.evaluate(is_taken, ["paste", ["text/html", "text/plain"], data])
    assert box.evaluate(is_taken, ["paste", ["text/html"], data])
    assert page.locator("#transcript").evaluate(is_taken, ["drop", [], data])
    expect(page.locator("#images img")).to_have_count(2)
    button(page, "Remove a.png").first.dblclick()
    button(page, "Remove a.png").click()


@pytest.mark.parametrize(("width", "height"), [(320, 568), (900, 400)])
def test_a_full_composer_covers_nothing_on_a_small_screen(page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    file = {"name": "a.png", "mimeType": "image/png", "buffer": image()}
    page.locator("#files").set_input_files([file] * 4)
    expect(page.locator("#images img")).to_have_count(4)
    page.get_by_label("Temperature").fill("3")
    button(page, "Show prompt").click()
    say(page, "line\n" * 30)
    expect(page.locator("#problem")).to_contain_text("Temperature")
    card, send, transcript = (
        page.locator(s).bounding_box() for s in (".chat", "#send", "#transcript")
    )
    assert send["y"] + send["height"] < card["y"] + card["height"]
    assert send["x"] + send["width"] < card["x"] + card["width"]
    assert transcript["height"] >= 100
    assert page.evaluate("document.documentElement.scrollWidth") == width
    page.set_viewport_size({"width": 1280, "height": 720})
    reload(page)


def test_the_overview_shows_a_runs_whole_total_and_why_batches_ended(
    fleet, page, redis_server, tmp_path
):
    client = fleet.front.client.with_options(api_key=KEY)
    table = client.files.create(file=("in.csv", b"id,prompt\n1,Hi\n2,Ho\n"), purpose="batch")
    failed = client.batches.create(
        input_file_id=table.id, endpoint="/v1/completions", completion_window="24h"
    )
    page.get_by_role("link", name="Overview").click()
    expect(page.locator("#batches tr", has_text=failed.id)).to_contain_text("a batch file is")

    files = Files(tmp_path, "--redis-url", redis_server.url, "--cell", CELL)
    waiting = (line(str(number), model="unserved").decode() for number in range(4999))
    files.write(["broken", *waiting])
    row = page.locator("#batches tr", has_text="run-")
    with files.start() as run:
        expect(row.locator("[data-label=Lines]")).to_have_text("1 / 5,000")
        expect(row.locator("[data-label=Failed]")).to_have_text("1")
        run.popen.send_signal(signal.SIGINT)
        expect(row).to_contain_text("It was interrupted.cancelled")
    assert "in.jsonl" not in page.content()


def test_a_live_model_is_chosen_over_one_with_no_worker_unless_the_user_picks(fleet, page):
    cards = [ModelCard("!gone", "!gone", 0, 4096), ModelCard("!other-name", MODEL, 0, 4096)]
    cards.append(ModelCard("!cannot-chat", "!cannot-chat", 0, 512, task="embed"))
    Scripts(fleet.redis, fleet.keys).run("announce", CARD_LIFETIME, *encode_cards(cards))
    reload(page)
    picker = page.get_by_label("Model")
    expect(picker.locator("option").first).to_have_text("!gone (no worker)")
    expect(picker).not_to_contain_text("!cannot-chat")
    expect(picker).to_have_value("!other-name")
    picker.select_option("!gone")
    page.wait_for_event("requestfinished", lambda request: request.url.endswith("/v1/fleet"))
    expect(page.locator("#model-note")).to_contain_text("No worker serves")
    expect(picker).to_have_value("!gone")
    fleet.redis.hdel(fleet.keys.models, *(card.name for card in cards))
    reload(page)


def test_messages_about_an_outage_end_with_it(page):
    page.tolerated = "net::ERR_|status of 404"
    page.get_by_label("Message", exact=True).fill("Hello")
    with page.route("**", lambda route: route.abort()):
        button(page, "Show prompt").click()
        expect(page.get_by_label("Rendered prompt")).to_contain_text("cannot be reached")
        button(page, "Send").click()
        expect(page.locator(".state")).to_contain_text("Reconnecting")
        expect(page.locator("#link")).to_have_text("Offline")
        page.evaluate("() => { const now = Date.now; Date.now = () => now() + 121_000; }")
        expect(page.locator("#problem")).to_contain_text("gave up")
        expect(page.locator("#cancelling")).not_to_be_empty()
    expect(page.get_by_label("Rendered prompt")).to_contain_text("Hello")
    for notice in ("#problem", "#cancelling", "#outage"):
        expect(page.locator(notice)).to_be_empty()
    page.wait_for_function("() => sessionStorage.length === 1")  # Only the key is left.


def test_the_console_works_under_a_proxys_prefix(fleet, page):
    root, outside = f"{fleet.front.url}/llm/", []

    def proxy(route):
        if not (url := route.request.url).startswith(root):
            outside.append(url)
        route.continue_(url=url.replace("/llm/", "/"))

    page.goto("about:blank")  # Or this page's polling would count as requests outside the prefix.
    with page.route("**", proxy):
        page.goto(f"{root}#/playground")
        unlock(page)  # Another prefix may be another deployment.
        expect(page.get_by_label("Model")).to_have_value(MODEL)
        say(page, "[plain]")
        assert pieces(finished(page)) == [PLAIN]
        assert outside == []
        page.goto(f"{fleet.front.url}/#/playground")
        expect(page.get_by_label("Model")).to_have_value(MODEL)


def test_polling_keeps_focus_and_selection_and_rests_in_a_hidden_tab(page):
    page.get_by_role("link", name="Overview").click()
    chart, worker = page.get_by_role("slider").first, page.locator("#workers code").first
    tab_to(page, chart)
    worker.select_text()
    expect(page.locator(".readout dd").first).to_have_text(re.compile(r"\d"))
    page.keyboard.press("Home")
    expect(chart).to_have_attribute("aria-valuetext", re.compile(r"\d s ago: Generated"))
    page.wait_for_event("requestfinished", lambda request: request.url.endswith("/v1/fleet"))
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true, configurable: true})")
    with pytest.raises(Exception, match="Timeout"):
        page.wait_for_event("request", timeout=1300)
    expect(chart).to_be_focused()
    assert page.evaluate("String(getSelection())") == worker.text_content()
    with page.expect_request("**/v1/fleet"):
        page.evaluate(
            "delete document.hidden; document.dispatchEvent(new Event('visibilitychange'))"
        )


def test_charts_break_at_resets_and_gaps_and_agree_with_the_metrics(page):
    generated = {0: 100, 1: 110, 2: 140, 3: 5, 4: 12, 60: 900, 62: 906}
    fields = {name: 1 + n % 7 for n, name in enumerate(bucket_fields("first_token", "online"))}
    rates, quantiles = page.evaluate(
        """async ([generated, fields]) => {
          const { History, quantile } = await import("./console/history.js");
          const history = new History();
          for (const [time, generated_tokens] of generated) {
            const late = time > 0 && { late: { generated_tokens: 1e6 } };
            history.add({ time, totals: { m: { generated_tokens }, ...late } });
          }
          const shares = Array.from({ length: 100 }, (_, n) => (n + 1) / 100);
          return [
            history.points.map(({ recent }) => recent?.generated),
            shares.map((share) => quantile(fields, "first_token", share)),
          ];
        }""",
        [[list(pair) for pair in generated.items()], fields],
    )
    assert rates == [None, 10, 20, None, 7, None, 3]
    histogram = Totals(fields).histogram("first_token")
    assert quantiles == pytest.approx([histogram.quantile((n + 1) / 100) for n in range(100)])


def test_stop_cancels_the_job_and_keeps_what_was_said(fleet, page):
    with frozen_in_mid_reply(fleet, page) as (job, _):
        page.get_by_role("heading", name="Tailrace").click()  # The focus leaves the playground.
        page.keyboard.press("Escape")
        expect(finished(page)).to_contain_text("Stopped.")
        assert is_cancelled(fleet, job)
    assert LONG.startswith(*pieces(finished(page)))


@pytest.mark.parametrize("reloads", [False, True])
def test_a_stop_during_an_outage_cancels_the_job_once_it_is_over(fleet, page, reloads):
    page.tolerated = "net::ERR_|status of 404"
    with frozen_in_mid_reply(fleet, page) as (job, _):
        with page.route("**/v1/**", lambda route: route.fulfill(status=404, body="No back end")):
            button(page, "Stop").click()
            for _ in range(5):
                page.wait_for_event("request", lambda request: request.method == "DELETE")
            expect(page.locator(".ending")).to_have_text("Stopping…")
            if reloads:
                page.reload()
            expect(page.locator("#cancelling")).to_contain_text("may still be running")
            assert not is_cancelled(fleet, job)
        expect(page.locator("#cancelling")).to_be_empty()
        assert is_cancelled(fleet, job)
    expect(page.locator(".ending")).to_have_text([] if reloads else ["Stopped."])


def test_a_stalled_reply_is_not_said_to_be_written_during_an_outage(fleet, page):
    page.tolerated = "status of 503"
    with frozen_in_mid_reply(fleet, page):
        with page.route("**/v1/fleet", lambda route: route.fulfill(status=503)):
            expect(page.locator(".state")).to_contain_text("does not answer")
        expect(page.locator(".state")).not_to_contain_text("does not answer")
        button(page, "Stop").click()
        expect(finished(page)).to_contain_text("Stopped.")


def test_forgetting_the_key_cancels_the_running_job(fleet, page):
    with frozen_in_mid_reply(fleet, page) as (job, _):
        button(page, "Forget key").click()
        expect(page.get_by_label("API key")).to_be_focused()
        wait_until(lambda: is_cancelled(fleet, job))
    unlock(page)


def test_a_reply_outlives_its_worker_and_its_gateway_and_marks_the_very_place(fleet, page):
    page.tolerated = "net::ERR_"
    with frozen_in_mid_reply(fleet, page) as (job, holder):
        holder.kill()
        fleet.workers.remove(holder)
        before = written(fleet, job)
        expect(page.locator(".assistant .text")).to_have_text(before)
        fleet.front.kill()
        expect(page.locator(".state")).to_contain_text("Reconnecting")
        expect(page.locator("#link")).to_have_text("Offline")
        fleet.front.start()
    start, resumed, takeover, rest = pieces(finished(page))
    assert (start, resumed, start + rest) == (before, "reconnected", LONG)
    assert re.fullmatch(r"worker (\w{8}) took over", takeover)[1] in fleet.workers[0].output
    expect(page.locator("#link")).to_have_text("Live")


def test_a_reply_says_when_no_worker_is_left_and_goes_on_with_a_new_one(fleet, page):
    reload(page)
    with frozen_in_mid_reply(fleet, page):
        while fleet.workers:
            fleet.workers.pop().kill()
    expect(page.locator(".state")).to_contain_text("No worker serves this model")
    expect(page.get_by_label("Model")).to_have_value(MODEL)
    fleet.workers.append(fleet.worker(fleet.reciter, *fleet.options, name=MODEL))
    start, _, rest = pieces(finished(page))
    assert start + rest == LONG
    expect(page.locator("#model-note")).to_contain_text("Context of")

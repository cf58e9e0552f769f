from playwright.sync_api import expect

expect.set_options(timeout=60_000)


def submit_form(page, button, texts_by_label):
    for label, text in texts_by_label.items():
        page.get_by_label(label, exact=True).fill(str(text))
    with page.expect_navigation():
        page.get_by_role("button", name=button, exact=True).click()


def search_member(page, **key):
    submit_form(page, "Explain", key)


def click_link(page, name):
    with page.expect_navigation():
        page.get_by_role("link", name=name, exact=True).click()

"""The page object for Open WebUI's chat page."""

from playwright.sync_api import expect


class ChatPage:
    def __init__(self, page, question):
        self.page = page
        self._question = question
        self.reply = page.locator("#response-content-container").last

    def send_question(self, connection="chat"):
        self.page.goto(f"/?model={connection}.deepseek-flash")
        self.page.locator("#chat-input").fill(self._question)
        self.page.locator("#send-message-button").click()
        self.page.wait_for_url("/c/*")

    def wait_for_completion(self):
        expect(self.page.get_by_role("button", name="Regenerate").last).to_be_visible()

    def iter_replies_across_reload(self):
        self.wait_for_completion()
        yield self.reply
        self.page.reload()
        self.wait_for_completion()
        yield self.reply

    def get_labels(self):
        """Returns the stored title and tags from the API, because the page shows tags only in a menu."""
        stored = self.page.request.get(f"/api/v1/chats/{self.page.url.rpartition('/')[2]}").json()
        return stored["title"], stored["meta"].get("tags")

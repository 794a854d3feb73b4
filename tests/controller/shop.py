"""A class of the program's, in another module than its callbacks."""

import threading


class Mailer:
    def __init__(self):
        self.to, self.sent, self._lock = "", [], threading.Lock()

    def send(self):
        with self._lock:
            self.sent.append(self.to)
        return f"sent to {self.to}"

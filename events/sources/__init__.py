"""The sources of outside notices: for each, a pure decoder beside a small watcher.

A decoder says what a payload means (`decoding`). A watcher only fetches payloads. The publisher
does the rest for all of them: it drops repeats, delivers, retries and reports health.
"""

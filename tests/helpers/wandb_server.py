"""As much of a W&B server as its real client needs to make and resume runs, on loopback."""

import gzip
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(
            gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        )
        if self.path.endswith("/file_stream"):
            status, answer = (
                200,
                self.server.take(self.path.split("/")[-2], request.get("files", {})),
            )
        else:
            status, answer = self.server.answer(request["query"], request.get("variables") or {})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.rows, self.summaries, self.deleted, self.refusals = defaultdict(list), {}, set(), 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def delete(self, run):
        self.deleted.add(run)
        del self.rows[run], self.summaries[run]

    def take(self, run, files):
        self.rows[run] += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
        for summary in files.get("wandb-summary.json", {}).get("content", []):
            self.summaries[run] = summary
        return {}

    def _bucket(self, run):
        rows = self.rows[run]
        tail = json.dumps([json.dumps(row) for row in rows[-1:]])
        counts = {"historyLineCount": len(rows), "logLineCount": 0, "eventsLineCount": 0}
        texts = {
            "summaryMetrics": self.summaries[run],
            "historyTail": tail,
            "eventsTail": "[]",
            "config": "{}",
        }
        project = {"id": "1", "name": "work", "entity": {"id": "1", "name": "me"}}
        return {
            "id": run,
            "name": run,
            "project": project,
            "wandbConfig": '{"t": {}}',
            **counts,
            **texts,
        }

    def answer(self, query, variables):
        run = variables.get("name") or variables.get("id")
        if "upsertBucket" in query:
            if run in self.deleted:  # The real server's status and words.
                self.refusals += 1
                message = f"run {run} was previously created and deleted; try a new run id"
                return 409, {"errors": [{"message": message}]}
            self.summaries.setdefault(run, "{}")
            return 200, {"data": {"upsertBucket": {"bucket": self._bucket(run)}}}
        bucket = self._bucket(run) if run in self.summaries else None
        project = {"id": "1", "name": "work", "bucket": bucket, "run": bucket}
        viewer = {"id": "1", "entity": "me", "username": "me"}
        uploads = {"runID": "1", "uploadHeaders": [], "files": []}
        return 200, {
            "data": {
                "viewer": viewer,
                "model": project,
                "project": project,
                "createRunFiles": uploads,
            }
        }

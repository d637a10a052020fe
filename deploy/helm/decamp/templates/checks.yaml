{{- $store := .Values.store }}
{{- if not (or $store.url $store.claim) }}
{{- fail "decamp needs a place for checkpoints: set store.url to a bucket, such as s3://BUCKET/PREFIX, or store.claim to a ReadWriteMany PersistentVolumeClaim in this namespace." }}
{{- end }}
{{- if and $store.url $store.claim }}
{{- fail "decamp keeps checkpoints in one place: set store.url or store.claim, not both." }}
{{- end }}
{{- if not .Values.image.repository }}
{{- fail "decamp has no published image: build deploy/Containerfile, push it, and set image.repository." }}
{{- end }}

# All four packs. Test them with: decamp rules test examples/packs.test.yaml
version: 1
packs: [make-room, park-idle, back-to-spot, call-for-help]

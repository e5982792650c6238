"""The tests of a store's namespaces."""

import anyio

from gravity.testing._conformance.base import (
    UNUSUAL_TEXTS,
    ConformanceBase,
    claim_session,
    list_ids,
    read_all,
    requires_feature,
    store_session,
)


class NamespaceConformance(ConformanceBase):
    @requires_feature("has_namespaces")
    async def test_equal_ids_in_two_namespaces_are_separate(self) -> None:
        async with self.open_store(60) as store:
            nested = store.with_namespace("a").with_namespace("b")
            names = [*filter(None, UNUSUAL_TEXTS), "b", "a/b", "a:b", "a\x01:b"]
            namespaces = [store, nested, *map(store.with_namespace, names)]
            for index, namespace in enumerate(namespaces):
                writer = await claim_session(namespace)
                assert await writer.append(str(index))
                await writer.open_request("r", 1.0, agent=str(index), release=True)
            for index, namespace in enumerate(namespaces):
                assert (await read_all(namespace))[0] == str(index)
                for listing in (namespace.sessions(), namespace.sessions(recent=True), namespace.list_due(1.0)):
                    assert [(info.id, info.agent) for info in await listing] == [("s", str(index))]
                assert [(row.id, row.session_id) for row in await namespace.list_requests(None, None)] == [("r", "s")]
                assert await namespace.locate("r") == "s"
                await namespace.session("s").delete()
                assert await namespace.locate("r") is None

    @requires_feature("has_namespaces")
    async def test_a_namespace_is_listed_and_pruned_alone(self) -> None:
        async with self._open_stores(2) as (store, other):
            for session_id in UNUSUAL_TEXTS:
                await store_session(store.with_namespace("a"), session_id)
            for outsider in (other, other.with_namespace("b")):
                assert await outsider.sessions() == await outsider.sessions(status="idle") == []
                assert await outsider.erase_idle(0) == 0
            namespace = other.with_namespace("a")
            listed = await namespace.sessions()
            assert await list_ids(namespace) == sorted(UNUSUAL_TEXTS)
            assert await namespace.sessions(after=listed[2], limit=2) == listed[3:5]
            for prefix in UNUSUAL_TEXTS:
                assert await namespace.sessions(prefix=prefix) == [info for info in listed if info.startswith(prefix)]
            await store_session(store, "s")
            assert await namespace.erase_idle(0) == len(UNUSUAL_TEXTS)
            assert await list_ids(other) == ["s"]

    @requires_feature("has_namespaces")
    async def test_work_wakes_only_its_own_namespace(self) -> None:
        async with self._open_stores(2) as (store, other):
            namespace = store.with_namespace("a")
            with anyio.fail_after(60), namespace.session("s").watch() as watch:
                while await watch.wait(0):
                    pass
                await store_session(other.with_namespace("a"), "s", status="ready")
                assert await watch.wait() and await namespace.wait_for_work()
            assert not await store.wait_for_work(0) and not await store.with_namespace("b").wait_for_work(0)

    @requires_feature("has_namespaces", "has_mailbox")
    async def test_each_namespace_has_its_own_mailboxes(self) -> None:
        async with self.open_store(60) as store:
            command = await store.with_namespace("a").add_command("s", "one", ["key"])
            assert await store.read_commands("s") == [] and await store.list_due(0.0) == []
            assert not await store.remove_command("s", command.position)
            assert (await store.add_command("s", "two", ["key"])).text == "two"
            assert await store.with_namespace("a").read_commands("s") == [command]

"""Programs that XLA would answer by ending the process. Each test runs in a process of its own."""

import pytest
from support import run_python


def test_empty_column_major_arrays():
    run_python(
        """
        jax.config.update("jax_num_cpu_devices", 2)
        by_columns = js.host("(a: f32[m, n].F, y: f32[m]) -> f32[m]")(lambda a, y: y + a.sum(1))
        by_rows = js.host("(a: f32[m, n], y: f32[m]) -> f32[m]")(lambda a, y: y + a.sum(1))
        gives = js.host("(a: f32[m, n]) -> f32[m, n].F")(lambda a: a)
        updates = js.host("(a: f32[m, n].F) -> a")(lambda a: a)
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))

        @jax.jit
        def mixed(a, y):
            y = by_rows(a, by_columns(a, y))
            return by_rows(updates(a), by_rows(gives(a), y)), gives(a), updates(a)

        for shape in [(2, 2, 0), (2, 0, 3), (0, 2, 3)]:
            a, y = np.ones(shape, "f"), np.ones(shape[:2], "f")
            for place in (None, rows):
                found = mixed(*jax.device_put((a, y), place))
                np.testing.assert_array_equal(found[0], y)
                assert found[1].shape == found[2].shape == shape

        lib = js.native(
            '''
            void rows(js::In<float, 2> a, js::In<float, 1> y, js::Out<float, 1> z) {
              for (int64_t i = 0; i < y.size(); ++i) {
                z(i) = y(i);
                for (int64_t j = 0; j < a.shape(1); ++j) z(i) += (j + 1) * a(i, j);
              }
            }
            void columns(js::In<float, 2> a, js::In<float, 1> y, js::Out<float, 1> z) {
              rows(a, y, z);
            }
            void keep(js::Out<float, 2>) {}
            ''',
            "rows(a: f32[m, n], y: f32[m]) -> f32[m]",
            "columns(a: f32[m, n].F, y: f32[m]) -> f32[m]",
            "keep(a: f32[m, n].F) -> a",
        )

        def shortened(a, y):
            a = a[..., 1:]
            return lib.rows(lib.keep(a), lib.rows(a, lib.columns(a, y)))

        export = jax.export.export(jax.jit(shortened), disabled_checks=js.export_checks())
        y = np.ones((2, 2), "f")
        symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, 2, n"), "f")
        empty = export(np.ones((2, 2, 1), "f"), y)
        for program, n in [(export(symbolic, y), 1), (export(symbolic, y), 3), (empty, 1)]:
            a = np.arange(4 * n, dtype="f").reshape(2, 2, n)
            for each in (program, js.relink(program, lib)):
                np.testing.assert_array_equal(each.call(a, y), y + 3 * a[..., 1:] @ np.arange(1, n))
        """
    )


def test_calls_in_the_computation_of_a_scatter_or_reduction_are_refused():
    run_python(
        r"""
        import pytest
        from jax import lax
        from jax._src.lax.windowed_reductions import _select_and_scatter

        sin = js.host("sin(x: f32) -> f32")(np.sin)

        @js.resource
        class Box:
            @js.method("(x: f32) -> f32", const=True)
            def read(self, x):
                return x

        x, at, zero = jnp.arange(4.0), jnp.array([1, 2]), np.float32(0)
        window = (2,), (2,), [(0, 0)]
        places = [
            lambda f: x.at[at].apply(f),
            lambda f: lax.reduce(x, zero, lambda a, b: a + f(b), (0,)),
            lambda f: lax.reduce_window(x, zero, lambda a, b: a + f(b), *window),
            lambda f: _select_and_scatter(x, lambda a, b: f(a) > b, *window, x[:2], zero, lax.add),
        ]
        calls = {"sin": sin, "Box.read": Box().read, r"tap\(id\)": lambda x: js.tap(id, through=x)}
        keep = js.native("void keep(float x, float& y) { y = x; }", "keep(x: f32) -> f32").keep
        export = jax.export.export(jax.jit(keep), disabled_checks=js.export_checks())
        calls["keep"] = export(zero).call
        for title, call in calls.items():
            nested = jax.jit(lambda x: lax.cond(x > 0, call, lambda x: x, x))
            for place in places:
                # The second has been lowered for a place where it is allowed when it is met again.
                for program in (lambda: place(call), lambda: (nested(zero), place(nested))):
                    with pytest.raises(js.Error, match=f"{title} cannot be called inside.*whole"):
                        jax.jit(program)()
            with pytest.raises(js.Error, match=title):
                places[0](call)

        # The advice works.
        np.testing.assert_allclose(x.at[at].set(sin(x[at])), x.at[at].apply(jnp.sin), rtol=1e-6)
        total = lax.scan(lambda a, b: (a + sin(b), None), zero, x)[0]
        np.testing.assert_allclose(total, np.sin(x).sum(), rtol=1e-6)
        """
    )


@pytest.mark.several_devices
def test_ordered_calls_with_no_array_in_a_sharded_program():
    run_python(
        """
        jax.config.update("jax_num_cpu_devices", 2)
        from jax import lax
        mesh = jax.sharding.Mesh(jax.devices(), "x")
        x = jax.device_put(jnp.ones(4), jax.NamedSharding(mesh, jax.P("x")))
        seen = []

        @js.resource
        class Bell:
            @js.method("()")
            def ring(self):
                seen.append(1)

        ping = js.host("ping()")(lambda: seen.append(1))

        def tap():
            js.tap(seen.append, "tap")

        def program(x, call):
            x = lax.fori_loop(0, 3, lambda i, x: jnp.sin(x), x)
            call()
            jax.jit(call)()
            lax.cond(x[0] > 0, call, lambda: None)
            lax.scan(lambda *_: (call(), None), None, length=2)
            return x

        each_device = jax.shard_map(tap, mesh=mesh, in_specs=(), out_specs=None)
        for call, count in [(tap, 5), (Bell().ring, 5), (ping, 5), (each_device, 10)]:
            for jit in (jax.jit, js.jit):
                seen.clear()
                found = jit(lambda x: program(x, lambda: call()))(x)
                js.sync()
                np.testing.assert_allclose(found, np.sin(np.sin(np.sin(1))), rtol=1e-6)
                assert len(seen) == count, seen
        """
    )

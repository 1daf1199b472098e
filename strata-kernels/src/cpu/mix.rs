pub(crate) unsafe fn run(_: &crate::ops::Mix) {
    unimplemented!()
}

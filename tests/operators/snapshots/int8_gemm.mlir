module {
  aie.device(npu2_5col) {
    %tile_0_0 = aie.tile(0, 0)
    %tile_0_2 = aie.tile(0, 2)
    %tile_1_0 = aie.tile(1, 0)
    %tile_1_2 = aie.tile(1, 2)
    %tile_2_0 = aie.tile(2, 0)
    %tile_2_2 = aie.tile(2, 2)
    %tile_3_0 = aie.tile(3, 0)
    %tile_3_2 = aie.tile(3, 2)
    %tile_4_0 = aie.tile(4, 0)
    %tile_4_1 = aie.tile(4, 1)
    %tile_4_2 = aie.tile(4, 2)
    func.func private @command_2048_512(memref<2048xi8>, memref<128xi32>) attributes {link_with = "command_af745b25f460.o"}
    func.func private @rows_begin(memref<128xi32>, memref<46848xi8>) attributes {link_with = "move_e3b0c44298fc.o"}
    func.func private @rows_next(memref<46848xi8>, i32) attributes {link_with = "move_e3b0c44298fc.o"}
    func.func private @rows_take(memref<2048xi8>, memref<46848xi8>, i32) attributes {link_with = "move_e3b0c44298fc.o"}
    func.func private @rows_give(memref<46848xi8>, memref<2048xi8>) attributes {link_with = "move_e3b0c44298fc.o"}
    func.func private @rows_trim_bf16(memref<46848xi8>) attributes {link_with = "trim_cae678482cb2.o"}
    func.func private @rows_peaks_bf16(memref<46848xi8>) attributes {link_with = "peaks_1fce13058edf.o"}
    func.func private @rows_codes_bf16_1(memref<46848xi8>) attributes {link_with = "codes_f18aef7abe35.o"}
    func.func private @rows_give_records(memref<46848xi8>, memref<1152xi8>, i32) attributes {link_with = "move_e3b0c44298fc.o"}
    func.func private @command_2304_256(memref<2304xi8>, memref<64xi32>) attributes {link_with = "command_3c477e48eae3.o"}
    func.func private @matmul_begin(memref<64xi32>, memref<16384xi8>, memref<896xi8>, i32) attributes {link_with = "matmul_ends_215f5365af1a.o"}
    func.func private @int8_expand_int8_g256_channel_row(memref<16640xi8>, memref<13312xi8>, memref<896xi8>) attributes {link_with = "int8_gemm_e223b25f468a.o"}
    func.func private @int8_gemm_int8_g256_channel_row(memref<2304xi8>, memref<13312xi8>, memref<16384xi8>, memref<896xi8>) attributes {link_with = "int8_gemm_e223b25f468a.o"}
    func.func private @matmul_finish(memref<16384xi8>, memref<896xi8>, memref<64xi8>) attributes {link_with = "matmul_ends_215f5365af1a.o"}
    aie.objectfifo @u0_a_0(%tile_0_0, {%tile_0_2}, 2 : i32) {prod_dma_channel = 0 : i32} : !aie.objectfifo<memref<2048xi8>>
    aie.objectfifo @u0_b_0(%tile_0_0, {%tile_0_2}, 2 : i32) {prod_dma_channel = 1 : i32} : !aie.objectfifo<memref<2048xi8>>
    aie.objectfifo @u0_out_0(%tile_0_2, {%tile_0_0}, 2 : i32) {cons_dma_channels = array<i32: 0>} : !aie.objectfifo<memref<2048xi8>>
    aie.objectfifo @u0_records_0(%tile_0_2, {%tile_0_0}, 2 : i32) {cons_dma_channels = array<i32: 1>} : !aie.objectfifo<memref<1152xi8>>
    aie.objectfifo @u0_a_1(%tile_1_0, {%tile_1_2}, 2 : i32) {prod_dma_channel = 0 : i32} : !aie.objectfifo<memref<2048xi8>>
    aie.objectfifo @u0_b_1(%tile_1_0, {%tile_1_2}, 2 : i32) {prod_dma_channel = 1 : i32} : !aie.objectfifo<memref<2048xi8>>
    aie.objectfifo @u0_out_1(%tile_1_2, {%tile_1_0}, 2 : i32) {cons_dma_channels = array<i32: 0>} : !aie.objectfifo<memref<2048xi8>>
    aie.objectfifo @u0_records_1(%tile_1_2, {%tile_1_0}, 2 : i32) {cons_dma_channels = array<i32: 1>} : !aie.objectfifo<memref<1152xi8>>
    aie.objectfifo @u0_a_2(%tile_2_0, {%tile_2_2}, 2 : i32) {prod_dma_channel = 0 : i32} : !aie.objectfifo<memref<2048xi8>>
    aie.objectfifo @u0_b_2(%tile_2_0, {%tile_2_2}, 2 : i32) {prod_dma_channel = 1 : i32} : !aie.objectfifo<memref<2048xi8>>
    aie.objectfifo @u0_out_2(%tile_2_2, {%tile_2_0}, 2 : i32) {cons_dma_channels = array<i32: 0>} : !aie.objectfifo<memref<2048xi8>>
    aie.objectfifo @u0_records_2(%tile_2_2, {%tile_2_0}, 2 : i32) {cons_dma_channels = array<i32: 1>} : !aie.objectfifo<memref<1152xi8>>
    aie.objectfifo @u0_a_3(%tile_3_0, {%tile_3_2}, 2 : i32) {prod_dma_channel = 0 : i32} : !aie.objectfifo<memref<2048xi8>>
    aie.objectfifo @u0_b_3(%tile_3_0, {%tile_3_2}, 2 : i32) {prod_dma_channel = 1 : i32} : !aie.objectfifo<memref<2048xi8>>
    aie.objectfifo @u0_out_3(%tile_3_2, {%tile_3_0}, 2 : i32) {cons_dma_channels = array<i32: 0>} : !aie.objectfifo<memref<2048xi8>>
    aie.objectfifo @u0_records_3(%tile_3_2, {%tile_3_0}, 2 : i32) {cons_dma_channels = array<i32: 1>} : !aie.objectfifo<memref<1152xi8>>
    aie.objectfifo @u1_x_0(%tile_4_0, {%tile_4_2}, 2 : i32) {prod_dma_channel = 0 : i32} : !aie.objectfifo<memref<2304xi8>>
    aie.objectfifo @u1_y_0(%tile_4_2, {%tile_4_0}, 2 : i32) {cons_dma_channels = array<i32: 0>} : !aie.objectfifo<memref<64xi8>>
    aie.objectfifo @u1_w_0(%tile_4_0, {%tile_4_1}, [4 : i32, 4 : i32]) {prod_dma_channel = 1 : i32} : !aie.objectfifo<memref<16640xi8>>
    aie.objectfifo @u1_w_0_cores(%tile_4_1, {%tile_4_2}, [4 : i32, 1 : i32]) : !aie.objectfifo<memref<16640xi8>>
    aie.objectfifo.link [@u1_w_0] -> [@u1_w_0_cores]([] [])
    %buffer_u0_command_0_2 = aie.buffer(%tile_0_2) {sym_name = "u0_command_0_2"} : memref<128xi32>
    %buffer_u0_work_0_2 = aie.buffer(%tile_0_2) {sym_name = "u0_work_0_2"} : memref<46848xi8>
    %buffer_u0_command_1_2 = aie.buffer(%tile_1_2) {sym_name = "u0_command_1_2"} : memref<128xi32>
    %buffer_u0_work_1_2 = aie.buffer(%tile_1_2) {sym_name = "u0_work_1_2"} : memref<46848xi8>
    %buffer_u0_command_2_2 = aie.buffer(%tile_2_2) {sym_name = "u0_command_2_2"} : memref<128xi32>
    %buffer_u0_work_2_2 = aie.buffer(%tile_2_2) {sym_name = "u0_work_2_2"} : memref<46848xi8>
    %buffer_u0_command_3_2 = aie.buffer(%tile_3_2) {sym_name = "u0_command_3_2"} : memref<128xi32>
    %buffer_u0_work_3_2 = aie.buffer(%tile_3_2) {sym_name = "u0_work_3_2"} : memref<46848xi8>
    %buffer_u1_command_0_2 = aie.buffer(%tile_4_2) {sym_name = "u1_command_0_2"} : memref<64xi32>
    %buffer_u1_state_0_2 = aie.buffer(%tile_4_2) {sym_name = "u1_state_0_2"} : memref<896xi8>
    %buffer_u1_sums_0_2 = aie.buffer(%tile_4_2) {sym_name = "u1_sums_0_2"} : memref<16384xi8>
    %buffer_u1_work_0_2 = aie.buffer(%tile_4_2) {sym_name = "u1_work_0_2"} : memref<13312xi8>
    aie.core(%tile_0_2) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      %c35 = arith.constant 35 : index
      %c0_i32 = arith.constant 0 : i32
      %c2 = arith.constant 2 : index
      %c1_i32 = arith.constant 1 : i32
      %c3 = arith.constant 3 : index
      %c64 = arith.constant 64 : index
      %c65 = arith.constant 65 : index
      %c10 = arith.constant 10 : index
      %c11 = arith.constant 11 : index
      %c12 = arith.constant 12 : index
      %c66 = arith.constant 66 : index
      %c67 = arith.constant 67 : index
      %c13 = arith.constant 13 : index
      %c14 = arith.constant 14 : index
      %c3_i32 = arith.constant 3 : i32
      %c34 = arith.constant 34 : index
      %c5_i32 = arith.constant 5 : i32
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        %1 = aie.objectfifo.acquire @u0_a_0(Consume, 1) : memref<2048xi8>
        func.call @command_2048_512(%1, %buffer_u0_command_0_2) : (memref<2048xi8>, memref<128xi32>) -> ()
        aie.objectfifo.release @u0_a_0(Consume, 1)
        func.call @rows_begin(%buffer_u0_command_0_2, %buffer_u0_work_0_2) : (memref<128xi32>, memref<46848xi8>) -> ()
        %2 = memref.load %buffer_u0_command_0_2[%c35] : memref<128xi32>
        %3 = arith.index_cast %2 : i32 to index
        scf.for %4 = %c0 to %3 step %c1 {
          %5 = memref.load %buffer_u0_command_0_2[%c0] : memref<128xi32>
          %6 = arith.index_cast %5 : i32 to index
          scf.for %7 = %c0 to %6 step %c1 {
            func.call @rows_next(%buffer_u0_work_0_2, %c0_i32) : (memref<46848xi8>, i32) -> ()
            %8 = memref.load %buffer_u0_command_0_2[%c1] : memref<128xi32>
            %9 = arith.index_cast %8 : i32 to index
            scf.for %10 = %c0 to %9 step %c1 {
              %11 = aie.objectfifo.acquire @u0_a_0(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%11, %buffer_u0_work_0_2, %c0_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @u0_a_0(Consume, 1)
            }
            %12 = memref.load %buffer_u0_command_0_2[%c2] : memref<128xi32>
            %13 = arith.index_cast %12 : i32 to index
            scf.for %14 = %c0 to %13 step %c1 {
              %15 = aie.objectfifo.acquire @u0_b_0(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%15, %buffer_u0_work_0_2, %c1_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @u0_b_0(Consume, 1)
            }
            %16 = memref.load %buffer_u0_command_0_2[%c3] : memref<128xi32>
            %17 = arith.index_cast %16 : i32 to index
            scf.for %18 = %c0 to %17 step %c1 {
              %19 = aie.objectfifo.acquire @u0_out_0(Produce, 1) : memref<2048xi8>
              func.call @rows_give(%buffer_u0_work_0_2, %19) : (memref<46848xi8>, memref<2048xi8>) -> ()
              aie.objectfifo.release @u0_out_0(Produce, 1)
            }
            %20 = memref.load %buffer_u0_command_0_2[%c64] : memref<128xi32>
            %21 = arith.index_cast %20 : i32 to index
            scf.for %22 = %c0 to %21 step %c1 {
              func.call @rows_trim_bf16(%buffer_u0_work_0_2) : (memref<46848xi8>) -> ()
            }
            %23 = memref.load %buffer_u0_command_0_2[%c65] : memref<128xi32>
            %24 = arith.index_cast %23 : i32 to index
            scf.for %25 = %c0 to %24 step %c1 {
              func.call @rows_peaks_bf16(%buffer_u0_work_0_2) : (memref<46848xi8>) -> ()
            }
          }
          %26 = memref.load %buffer_u0_command_0_2[%c10] : memref<128xi32>
          %27 = arith.index_cast %26 : i32 to index
          scf.for %28 = %c0 to %27 step %c1 {
            func.call @rows_next(%buffer_u0_work_0_2, %c1_i32) : (memref<46848xi8>, i32) -> ()
            %29 = memref.load %buffer_u0_command_0_2[%c11] : memref<128xi32>
            %30 = arith.index_cast %29 : i32 to index
            scf.for %31 = %c0 to %30 step %c1 {
              %32 = aie.objectfifo.acquire @u0_a_0(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%32, %buffer_u0_work_0_2, %c0_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @u0_a_0(Consume, 1)
            }
            %33 = memref.load %buffer_u0_command_0_2[%c12] : memref<128xi32>
            %34 = arith.index_cast %33 : i32 to index
            scf.for %35 = %c0 to %34 step %c1 {
              %36 = aie.objectfifo.acquire @u0_b_0(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%36, %buffer_u0_work_0_2, %c1_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @u0_b_0(Consume, 1)
            }
            %37 = memref.load %buffer_u0_command_0_2[%c66] : memref<128xi32>
            %38 = arith.index_cast %37 : i32 to index
            scf.for %39 = %c0 to %38 step %c1 {
              func.call @rows_trim_bf16(%buffer_u0_work_0_2) : (memref<46848xi8>) -> ()
            }
            %40 = memref.load %buffer_u0_command_0_2[%c67] : memref<128xi32>
            %41 = arith.index_cast %40 : i32 to index
            scf.for %42 = %c0 to %41 step %c1 {
              func.call @rows_codes_bf16_1(%buffer_u0_work_0_2) : (memref<46848xi8>) -> ()
            }
            %43 = memref.load %buffer_u0_command_0_2[%c13] : memref<128xi32>
            %44 = arith.index_cast %43 : i32 to index
            scf.for %45 = %c0 to %44 step %c1 {
              %46 = aie.objectfifo.acquire @u0_out_0(Produce, 1) : memref<2048xi8>
              func.call @rows_give(%buffer_u0_work_0_2, %46) : (memref<46848xi8>, memref<2048xi8>) -> ()
              aie.objectfifo.release @u0_out_0(Produce, 1)
            }
            %47 = memref.load %buffer_u0_command_0_2[%c14] : memref<128xi32>
            %48 = arith.index_cast %47 : i32 to index
            scf.for %49 = %c0 to %48 step %c1 {
              %50 = aie.objectfifo.acquire @u0_records_0(Produce, 1) : memref<1152xi8>
              func.call @rows_give_records(%buffer_u0_work_0_2, %50, %c3_i32) : (memref<46848xi8>, memref<1152xi8>, i32) -> ()
              aie.objectfifo.release @u0_records_0(Produce, 1)
            }
          }
        }
        %51 = memref.load %buffer_u0_command_0_2[%c34] : memref<128xi32>
        %52 = arith.index_cast %51 : i32 to index
        scf.for %53 = %c0 to %52 step %c1 {
          %54 = aie.objectfifo.acquire @u0_records_0(Produce, 1) : memref<1152xi8>
          func.call @rows_give_records(%buffer_u0_work_0_2, %54, %c5_i32) : (memref<46848xi8>, memref<1152xi8>, i32) -> ()
          aie.objectfifo.release @u0_records_0(Produce, 1)
        }
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 2560 : i32}
    aie.core(%tile_1_2) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      %c35 = arith.constant 35 : index
      %c0_i32 = arith.constant 0 : i32
      %c2 = arith.constant 2 : index
      %c1_i32 = arith.constant 1 : i32
      %c3 = arith.constant 3 : index
      %c64 = arith.constant 64 : index
      %c65 = arith.constant 65 : index
      %c10 = arith.constant 10 : index
      %c11 = arith.constant 11 : index
      %c12 = arith.constant 12 : index
      %c66 = arith.constant 66 : index
      %c67 = arith.constant 67 : index
      %c13 = arith.constant 13 : index
      %c14 = arith.constant 14 : index
      %c3_i32 = arith.constant 3 : i32
      %c34 = arith.constant 34 : index
      %c5_i32 = arith.constant 5 : i32
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        %1 = aie.objectfifo.acquire @u0_a_1(Consume, 1) : memref<2048xi8>
        func.call @command_2048_512(%1, %buffer_u0_command_1_2) : (memref<2048xi8>, memref<128xi32>) -> ()
        aie.objectfifo.release @u0_a_1(Consume, 1)
        func.call @rows_begin(%buffer_u0_command_1_2, %buffer_u0_work_1_2) : (memref<128xi32>, memref<46848xi8>) -> ()
        %2 = memref.load %buffer_u0_command_1_2[%c35] : memref<128xi32>
        %3 = arith.index_cast %2 : i32 to index
        scf.for %4 = %c0 to %3 step %c1 {
          %5 = memref.load %buffer_u0_command_1_2[%c0] : memref<128xi32>
          %6 = arith.index_cast %5 : i32 to index
          scf.for %7 = %c0 to %6 step %c1 {
            func.call @rows_next(%buffer_u0_work_1_2, %c0_i32) : (memref<46848xi8>, i32) -> ()
            %8 = memref.load %buffer_u0_command_1_2[%c1] : memref<128xi32>
            %9 = arith.index_cast %8 : i32 to index
            scf.for %10 = %c0 to %9 step %c1 {
              %11 = aie.objectfifo.acquire @u0_a_1(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%11, %buffer_u0_work_1_2, %c0_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @u0_a_1(Consume, 1)
            }
            %12 = memref.load %buffer_u0_command_1_2[%c2] : memref<128xi32>
            %13 = arith.index_cast %12 : i32 to index
            scf.for %14 = %c0 to %13 step %c1 {
              %15 = aie.objectfifo.acquire @u0_b_1(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%15, %buffer_u0_work_1_2, %c1_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @u0_b_1(Consume, 1)
            }
            %16 = memref.load %buffer_u0_command_1_2[%c3] : memref<128xi32>
            %17 = arith.index_cast %16 : i32 to index
            scf.for %18 = %c0 to %17 step %c1 {
              %19 = aie.objectfifo.acquire @u0_out_1(Produce, 1) : memref<2048xi8>
              func.call @rows_give(%buffer_u0_work_1_2, %19) : (memref<46848xi8>, memref<2048xi8>) -> ()
              aie.objectfifo.release @u0_out_1(Produce, 1)
            }
            %20 = memref.load %buffer_u0_command_1_2[%c64] : memref<128xi32>
            %21 = arith.index_cast %20 : i32 to index
            scf.for %22 = %c0 to %21 step %c1 {
              func.call @rows_trim_bf16(%buffer_u0_work_1_2) : (memref<46848xi8>) -> ()
            }
            %23 = memref.load %buffer_u0_command_1_2[%c65] : memref<128xi32>
            %24 = arith.index_cast %23 : i32 to index
            scf.for %25 = %c0 to %24 step %c1 {
              func.call @rows_peaks_bf16(%buffer_u0_work_1_2) : (memref<46848xi8>) -> ()
            }
          }
          %26 = memref.load %buffer_u0_command_1_2[%c10] : memref<128xi32>
          %27 = arith.index_cast %26 : i32 to index
          scf.for %28 = %c0 to %27 step %c1 {
            func.call @rows_next(%buffer_u0_work_1_2, %c1_i32) : (memref<46848xi8>, i32) -> ()
            %29 = memref.load %buffer_u0_command_1_2[%c11] : memref<128xi32>
            %30 = arith.index_cast %29 : i32 to index
            scf.for %31 = %c0 to %30 step %c1 {
              %32 = aie.objectfifo.acquire @u0_a_1(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%32, %buffer_u0_work_1_2, %c0_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @u0_a_1(Consume, 1)
            }
            %33 = memref.load %buffer_u0_command_1_2[%c12] : memref<128xi32>
            %34 = arith.index_cast %33 : i32 to index
            scf.for %35 = %c0 to %34 step %c1 {
              %36 = aie.objectfifo.acquire @u0_b_1(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%36, %buffer_u0_work_1_2, %c1_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @u0_b_1(Consume, 1)
            }
            %37 = memref.load %buffer_u0_command_1_2[%c66] : memref<128xi32>
            %38 = arith.index_cast %37 : i32 to index
            scf.for %39 = %c0 to %38 step %c1 {
              func.call @rows_trim_bf16(%buffer_u0_work_1_2) : (memref<46848xi8>) -> ()
            }
            %40 = memref.load %buffer_u0_command_1_2[%c67] : memref<128xi32>
            %41 = arith.index_cast %40 : i32 to index
            scf.for %42 = %c0 to %41 step %c1 {
              func.call @rows_codes_bf16_1(%buffer_u0_work_1_2) : (memref<46848xi8>) -> ()
            }
            %43 = memref.load %buffer_u0_command_1_2[%c13] : memref<128xi32>
            %44 = arith.index_cast %43 : i32 to index
            scf.for %45 = %c0 to %44 step %c1 {
              %46 = aie.objectfifo.acquire @u0_out_1(Produce, 1) : memref<2048xi8>
              func.call @rows_give(%buffer_u0_work_1_2, %46) : (memref<46848xi8>, memref<2048xi8>) -> ()
              aie.objectfifo.release @u0_out_1(Produce, 1)
            }
            %47 = memref.load %buffer_u0_command_1_2[%c14] : memref<128xi32>
            %48 = arith.index_cast %47 : i32 to index
            scf.for %49 = %c0 to %48 step %c1 {
              %50 = aie.objectfifo.acquire @u0_records_1(Produce, 1) : memref<1152xi8>
              func.call @rows_give_records(%buffer_u0_work_1_2, %50, %c3_i32) : (memref<46848xi8>, memref<1152xi8>, i32) -> ()
              aie.objectfifo.release @u0_records_1(Produce, 1)
            }
          }
        }
        %51 = memref.load %buffer_u0_command_1_2[%c34] : memref<128xi32>
        %52 = arith.index_cast %51 : i32 to index
        scf.for %53 = %c0 to %52 step %c1 {
          %54 = aie.objectfifo.acquire @u0_records_1(Produce, 1) : memref<1152xi8>
          func.call @rows_give_records(%buffer_u0_work_1_2, %54, %c5_i32) : (memref<46848xi8>, memref<1152xi8>, i32) -> ()
          aie.objectfifo.release @u0_records_1(Produce, 1)
        }
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 2560 : i32}
    aie.core(%tile_2_2) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      %c35 = arith.constant 35 : index
      %c0_i32 = arith.constant 0 : i32
      %c2 = arith.constant 2 : index
      %c1_i32 = arith.constant 1 : i32
      %c3 = arith.constant 3 : index
      %c64 = arith.constant 64 : index
      %c65 = arith.constant 65 : index
      %c10 = arith.constant 10 : index
      %c11 = arith.constant 11 : index
      %c12 = arith.constant 12 : index
      %c66 = arith.constant 66 : index
      %c67 = arith.constant 67 : index
      %c13 = arith.constant 13 : index
      %c14 = arith.constant 14 : index
      %c3_i32 = arith.constant 3 : i32
      %c34 = arith.constant 34 : index
      %c5_i32 = arith.constant 5 : i32
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        %1 = aie.objectfifo.acquire @u0_a_2(Consume, 1) : memref<2048xi8>
        func.call @command_2048_512(%1, %buffer_u0_command_2_2) : (memref<2048xi8>, memref<128xi32>) -> ()
        aie.objectfifo.release @u0_a_2(Consume, 1)
        func.call @rows_begin(%buffer_u0_command_2_2, %buffer_u0_work_2_2) : (memref<128xi32>, memref<46848xi8>) -> ()
        %2 = memref.load %buffer_u0_command_2_2[%c35] : memref<128xi32>
        %3 = arith.index_cast %2 : i32 to index
        scf.for %4 = %c0 to %3 step %c1 {
          %5 = memref.load %buffer_u0_command_2_2[%c0] : memref<128xi32>
          %6 = arith.index_cast %5 : i32 to index
          scf.for %7 = %c0 to %6 step %c1 {
            func.call @rows_next(%buffer_u0_work_2_2, %c0_i32) : (memref<46848xi8>, i32) -> ()
            %8 = memref.load %buffer_u0_command_2_2[%c1] : memref<128xi32>
            %9 = arith.index_cast %8 : i32 to index
            scf.for %10 = %c0 to %9 step %c1 {
              %11 = aie.objectfifo.acquire @u0_a_2(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%11, %buffer_u0_work_2_2, %c0_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @u0_a_2(Consume, 1)
            }
            %12 = memref.load %buffer_u0_command_2_2[%c2] : memref<128xi32>
            %13 = arith.index_cast %12 : i32 to index
            scf.for %14 = %c0 to %13 step %c1 {
              %15 = aie.objectfifo.acquire @u0_b_2(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%15, %buffer_u0_work_2_2, %c1_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @u0_b_2(Consume, 1)
            }
            %16 = memref.load %buffer_u0_command_2_2[%c3] : memref<128xi32>
            %17 = arith.index_cast %16 : i32 to index
            scf.for %18 = %c0 to %17 step %c1 {
              %19 = aie.objectfifo.acquire @u0_out_2(Produce, 1) : memref<2048xi8>
              func.call @rows_give(%buffer_u0_work_2_2, %19) : (memref<46848xi8>, memref<2048xi8>) -> ()
              aie.objectfifo.release @u0_out_2(Produce, 1)
            }
            %20 = memref.load %buffer_u0_command_2_2[%c64] : memref<128xi32>
            %21 = arith.index_cast %20 : i32 to index
            scf.for %22 = %c0 to %21 step %c1 {
              func.call @rows_trim_bf16(%buffer_u0_work_2_2) : (memref<46848xi8>) -> ()
            }
            %23 = memref.load %buffer_u0_command_2_2[%c65] : memref<128xi32>
            %24 = arith.index_cast %23 : i32 to index
            scf.for %25 = %c0 to %24 step %c1 {
              func.call @rows_peaks_bf16(%buffer_u0_work_2_2) : (memref<46848xi8>) -> ()
            }
          }
          %26 = memref.load %buffer_u0_command_2_2[%c10] : memref<128xi32>
          %27 = arith.index_cast %26 : i32 to index
          scf.for %28 = %c0 to %27 step %c1 {
            func.call @rows_next(%buffer_u0_work_2_2, %c1_i32) : (memref<46848xi8>, i32) -> ()
            %29 = memref.load %buffer_u0_command_2_2[%c11] : memref<128xi32>
            %30 = arith.index_cast %29 : i32 to index
            scf.for %31 = %c0 to %30 step %c1 {
              %32 = aie.objectfifo.acquire @u0_a_2(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%32, %buffer_u0_work_2_2, %c0_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @u0_a_2(Consume, 1)
            }
            %33 = memref.load %buffer_u0_command_2_2[%c12] : memref<128xi32>
            %34 = arith.index_cast %33 : i32 to index
            scf.for %35 = %c0 to %34 step %c1 {
              %36 = aie.objectfifo.acquire @u0_b_2(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%36, %buffer_u0_work_2_2, %c1_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @u0_b_2(Consume, 1)
            }
            %37 = memref.load %buffer_u0_command_2_2[%c66] : memref<128xi32>
            %38 = arith.index_cast %37 : i32 to index
            scf.for %39 = %c0 to %38 step %c1 {
              func.call @rows_trim_bf16(%buffer_u0_work_2_2) : (memref<46848xi8>) -> ()
            }
            %40 = memref.load %buffer_u0_command_2_2[%c67] : memref<128xi32>
            %41 = arith.index_cast %40 : i32 to index
            scf.for %42 = %c0 to %41 step %c1 {
              func.call @rows_codes_bf16_1(%buffer_u0_work_2_2) : (memref<46848xi8>) -> ()
            }
            %43 = memref.load %buffer_u0_command_2_2[%c13] : memref<128xi32>
            %44 = arith.index_cast %43 : i32 to index
            scf.for %45 = %c0 to %44 step %c1 {
              %46 = aie.objectfifo.acquire @u0_out_2(Produce, 1) : memref<2048xi8>
              func.call @rows_give(%buffer_u0_work_2_2, %46) : (memref<46848xi8>, memref<2048xi8>) -> ()
              aie.objectfifo.release @u0_out_2(Produce, 1)
            }
            %47 = memref.load %buffer_u0_command_2_2[%c14] : memref<128xi32>
            %48 = arith.index_cast %47 : i32 to index
            scf.for %49 = %c0 to %48 step %c1 {
              %50 = aie.objectfifo.acquire @u0_records_2(Produce, 1) : memref<1152xi8>
              func.call @rows_give_records(%buffer_u0_work_2_2, %50, %c3_i32) : (memref<46848xi8>, memref<1152xi8>, i32) -> ()
              aie.objectfifo.release @u0_records_2(Produce, 1)
            }
          }
        }
        %51 = memref.load %buffer_u0_command_2_2[%c34] : memref<128xi32>
        %52 = arith.index_cast %51 : i32 to index
        scf.for %53 = %c0 to %52 step %c1 {
          %54 = aie.objectfifo.acquire @u0_records_2(Produce, 1) : memref<1152xi8>
          func.call @rows_give_records(%buffer_u0_work_2_2, %54, %c5_i32) : (memref<46848xi8>, memref<1152xi8>, i32) -> ()
          aie.objectfifo.release @u0_records_2(Produce, 1)
        }
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 2560 : i32}
    aie.core(%tile_3_2) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      %c35 = arith.constant 35 : index
      %c0_i32 = arith.constant 0 : i32
      %c2 = arith.constant 2 : index
      %c1_i32 = arith.constant 1 : i32
      %c3 = arith.constant 3 : index
      %c64 = arith.constant 64 : index
      %c65 = arith.constant 65 : index
      %c10 = arith.constant 10 : index
      %c11 = arith.constant 11 : index
      %c12 = arith.constant 12 : index
      %c66 = arith.constant 66 : index
      %c67 = arith.constant 67 : index
      %c13 = arith.constant 13 : index
      %c14 = arith.constant 14 : index
      %c3_i32 = arith.constant 3 : i32
      %c34 = arith.constant 34 : index
      %c5_i32 = arith.constant 5 : i32
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        %1 = aie.objectfifo.acquire @u0_a_3(Consume, 1) : memref<2048xi8>
        func.call @command_2048_512(%1, %buffer_u0_command_3_2) : (memref<2048xi8>, memref<128xi32>) -> ()
        aie.objectfifo.release @u0_a_3(Consume, 1)
        func.call @rows_begin(%buffer_u0_command_3_2, %buffer_u0_work_3_2) : (memref<128xi32>, memref<46848xi8>) -> ()
        %2 = memref.load %buffer_u0_command_3_2[%c35] : memref<128xi32>
        %3 = arith.index_cast %2 : i32 to index
        scf.for %4 = %c0 to %3 step %c1 {
          %5 = memref.load %buffer_u0_command_3_2[%c0] : memref<128xi32>
          %6 = arith.index_cast %5 : i32 to index
          scf.for %7 = %c0 to %6 step %c1 {
            func.call @rows_next(%buffer_u0_work_3_2, %c0_i32) : (memref<46848xi8>, i32) -> ()
            %8 = memref.load %buffer_u0_command_3_2[%c1] : memref<128xi32>
            %9 = arith.index_cast %8 : i32 to index
            scf.for %10 = %c0 to %9 step %c1 {
              %11 = aie.objectfifo.acquire @u0_a_3(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%11, %buffer_u0_work_3_2, %c0_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @u0_a_3(Consume, 1)
            }
            %12 = memref.load %buffer_u0_command_3_2[%c2] : memref<128xi32>
            %13 = arith.index_cast %12 : i32 to index
            scf.for %14 = %c0 to %13 step %c1 {
              %15 = aie.objectfifo.acquire @u0_b_3(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%15, %buffer_u0_work_3_2, %c1_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @u0_b_3(Consume, 1)
            }
            %16 = memref.load %buffer_u0_command_3_2[%c3] : memref<128xi32>
            %17 = arith.index_cast %16 : i32 to index
            scf.for %18 = %c0 to %17 step %c1 {
              %19 = aie.objectfifo.acquire @u0_out_3(Produce, 1) : memref<2048xi8>
              func.call @rows_give(%buffer_u0_work_3_2, %19) : (memref<46848xi8>, memref<2048xi8>) -> ()
              aie.objectfifo.release @u0_out_3(Produce, 1)
            }
            %20 = memref.load %buffer_u0_command_3_2[%c64] : memref<128xi32>
            %21 = arith.index_cast %20 : i32 to index
            scf.for %22 = %c0 to %21 step %c1 {
              func.call @rows_trim_bf16(%buffer_u0_work_3_2) : (memref<46848xi8>) -> ()
            }
            %23 = memref.load %buffer_u0_command_3_2[%c65] : memref<128xi32>
            %24 = arith.index_cast %23 : i32 to index
            scf.for %25 = %c0 to %24 step %c1 {
              func.call @rows_peaks_bf16(%buffer_u0_work_3_2) : (memref<46848xi8>) -> ()
            }
          }
          %26 = memref.load %buffer_u0_command_3_2[%c10] : memref<128xi32>
          %27 = arith.index_cast %26 : i32 to index
          scf.for %28 = %c0 to %27 step %c1 {
            func.call @rows_next(%buffer_u0_work_3_2, %c1_i32) : (memref<46848xi8>, i32) -> ()
            %29 = memref.load %buffer_u0_command_3_2[%c11] : memref<128xi32>
            %30 = arith.index_cast %29 : i32 to index
            scf.for %31 = %c0 to %30 step %c1 {
              %32 = aie.objectfifo.acquire @u0_a_3(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%32, %buffer_u0_work_3_2, %c0_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @u0_a_3(Consume, 1)
            }
            %33 = memref.load %buffer_u0_command_3_2[%c12] : memref<128xi32>
            %34 = arith.index_cast %33 : i32 to index
            scf.for %35 = %c0 to %34 step %c1 {
              %36 = aie.objectfifo.acquire @u0_b_3(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%36, %buffer_u0_work_3_2, %c1_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @u0_b_3(Consume, 1)
            }
            %37 = memref.load %buffer_u0_command_3_2[%c66] : memref<128xi32>
            %38 = arith.index_cast %37 : i32 to index
            scf.for %39 = %c0 to %38 step %c1 {
              func.call @rows_trim_bf16(%buffer_u0_work_3_2) : (memref<46848xi8>) -> ()
            }
            %40 = memref.load %buffer_u0_command_3_2[%c67] : memref<128xi32>
            %41 = arith.index_cast %40 : i32 to index
            scf.for %42 = %c0 to %41 step %c1 {
              func.call @rows_codes_bf16_1(%buffer_u0_work_3_2) : (memref<46848xi8>) -> ()
            }
            %43 = memref.load %buffer_u0_command_3_2[%c13] : memref<128xi32>
            %44 = arith.index_cast %43 : i32 to index
            scf.for %45 = %c0 to %44 step %c1 {
              %46 = aie.objectfifo.acquire @u0_out_3(Produce, 1) : memref<2048xi8>
              func.call @rows_give(%buffer_u0_work_3_2, %46) : (memref<46848xi8>, memref<2048xi8>) -> ()
              aie.objectfifo.release @u0_out_3(Produce, 1)
            }
            %47 = memref.load %buffer_u0_command_3_2[%c14] : memref<128xi32>
            %48 = arith.index_cast %47 : i32 to index
            scf.for %49 = %c0 to %48 step %c1 {
              %50 = aie.objectfifo.acquire @u0_records_3(Produce, 1) : memref<1152xi8>
              func.call @rows_give_records(%buffer_u0_work_3_2, %50, %c3_i32) : (memref<46848xi8>, memref<1152xi8>, i32) -> ()
              aie.objectfifo.release @u0_records_3(Produce, 1)
            }
          }
        }
        %51 = memref.load %buffer_u0_command_3_2[%c34] : memref<128xi32>
        %52 = arith.index_cast %51 : i32 to index
        scf.for %53 = %c0 to %52 step %c1 {
          %54 = aie.objectfifo.acquire @u0_records_3(Produce, 1) : memref<1152xi8>
          func.call @rows_give_records(%buffer_u0_work_3_2, %54, %c5_i32) : (memref<46848xi8>, memref<1152xi8>, i32) -> ()
          aie.objectfifo.release @u0_records_3(Produce, 1)
        }
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 2560 : i32}
    aie.core(%tile_4_2) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      %c40 = arith.constant 40 : index
      %c0_i32 = arith.constant 0 : i32
      %c16 = arith.constant 16 : index
      %c20 = arith.constant 20 : index
      %c22 = arith.constant 22 : index
      %c48 = arith.constant 48 : index
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        %1 = aie.objectfifo.acquire @u1_x_0(Consume, 1) : memref<2304xi8>
        func.call @command_2304_256(%1, %buffer_u1_command_0_2) : (memref<2304xi8>, memref<64xi32>) -> ()
        aie.objectfifo.release @u1_x_0(Consume, 1)
        %2 = memref.load %buffer_u1_command_0_2[%c40] : memref<64xi32>
        %3 = arith.index_cast %2 : i32 to index
        scf.for %4 = %c0 to %3 step %c1 {
          func.call @matmul_begin(%buffer_u1_command_0_2, %buffer_u1_sums_0_2, %buffer_u1_state_0_2, %c0_i32) : (memref<64xi32>, memref<16384xi8>, memref<896xi8>, i32) -> ()
          %5 = memref.load %buffer_u1_command_0_2[%c16] : memref<64xi32>
          %6 = arith.index_cast %5 : i32 to index
          scf.for %7 = %c0 to %6 step %c1 {
            %8 = aie.objectfifo.acquire @u1_w_0_cores(Consume, 1) : memref<16640xi8>
            func.call @int8_expand_int8_g256_channel_row(%8, %buffer_u1_work_0_2, %buffer_u1_state_0_2) : (memref<16640xi8>, memref<13312xi8>, memref<896xi8>) -> ()
            aie.objectfifo.release @u1_w_0_cores(Consume, 1)
            %9 = memref.load %buffer_u1_command_0_2[%c20] : memref<64xi32>
            %10 = arith.index_cast %9 : i32 to index
            scf.for %11 = %c0 to %10 step %c1 {
              %12 = aie.objectfifo.acquire @u1_x_0(Consume, 1) : memref<2304xi8>
              func.call @int8_gemm_int8_g256_channel_row(%12, %buffer_u1_work_0_2, %buffer_u1_sums_0_2, %buffer_u1_state_0_2) : (memref<2304xi8>, memref<13312xi8>, memref<16384xi8>, memref<896xi8>) -> ()
              aie.objectfifo.release @u1_x_0(Consume, 1)
            }
          }
          %13 = memref.load %buffer_u1_command_0_2[%c22] : memref<64xi32>
          %14 = arith.index_cast %13 : i32 to index
          scf.for %15 = %c0 to %14 step %c1 {
            %16 = aie.objectfifo.acquire @u1_y_0(Produce, 1) : memref<64xi8>
            func.call @matmul_finish(%buffer_u1_sums_0_2, %buffer_u1_state_0_2, %16) : (memref<16384xi8>, memref<896xi8>, memref<64xi8>) -> ()
            aie.objectfifo.release @u1_y_0(Produce, 1)
          }
        }
        %17 = memref.load %buffer_u1_command_0_2[%c48] : memref<64xi32>
        %18 = arith.index_cast %17 : i32 to index
        scf.for %19 = %c0 to %18 step %c1 {
          %20 = aie.objectfifo.acquire @u1_x_0(Consume, 1) : memref<2304xi8>
          aie.objectfifo.release @u1_x_0(Consume, 1)
        }
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 3072 : i32}
    aie.runtime_sequence(%arg0: memref<72192xi8>, %arg1: memref<90112xi8>, %arg2: memref<33280xi8>) {
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 65536][1, 1, 1, 2048][0, 0, 0, 1]) {id = 0 : i64, metadata = @u0_a_0} : memref<72192xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 1, 32768][0, 0, 0, 1]) {id = 1 : i64, metadata = @u0_a_0} : memref<72192xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 0][1, 1, 1, 18432][0, 0, 0, 1]) {id = 4 : i64, metadata = @u0_records_0, issue_token = true} : memref<90112xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 65536][1, 1, 1, 2048][0, 0, 0, 1]) {id = 0 : i64, metadata = @u0_a_1} : memref<72192xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 32768][1, 1, 1, 32768][0, 0, 0, 1]) {id = 1 : i64, metadata = @u0_a_1} : memref<72192xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 18432][1, 1, 1, 18432][0, 0, 0, 1]) {id = 4 : i64, metadata = @u0_records_1, issue_token = true} : memref<90112xi8>
      aiex.npu.dma_wait {symbol = @u0_records_0}
      aiex.npu.dma_wait {symbol = @u0_records_1}
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 67584][1, 1, 1, 2304][0, 0, 0, 1]) {id = 0 : i64, metadata = @u1_x_0} : memref<72192xi8>
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 0][1, 1, 1, 33280][0, 0, 0, 1]) {id = 4 : i64, metadata = @u1_w_0} : memref<33280xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 73728][1, 1, 128, 64][0, 0, 128, 1]) {id = 8 : i64, metadata = @u1_y_0, issue_token = true} : memref<90112xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 0][1, 1, 1, 73728][0, 0, 0, 1]) {id = 1 : i64, metadata = @u1_x_0} : memref<90112xi8>
      aiex.npu.dma_wait {symbol = @u1_y_0}
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 69888][1, 1, 1, 2304][0, 0, 0, 1]) {id = 2 : i64, metadata = @u1_x_0} : memref<72192xi8>
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 0][1, 1, 1, 33280][0, 0, 0, 1]) {id = 5 : i64, metadata = @u1_w_0} : memref<33280xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 73792][1, 1, 128, 64][0, 0, 128, 1]) {id = 9 : i64, metadata = @u1_y_0, issue_token = true} : memref<90112xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 0][1, 1, 1, 73728][0, 0, 0, 1]) {id = 3 : i64, metadata = @u1_x_0} : memref<90112xi8>
      aiex.npu.dma_wait {symbol = @u1_y_0}
    }
  }
}
